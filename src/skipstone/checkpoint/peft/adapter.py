"""What an adapter changes in its base, by the names of the base's tensors.

Every tensor of the adapter's file is given a meaning here, or is refused.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from skipstone.checkpoint.experts import unstack_experts
from skipstone.checkpoint.finetuned import unwrapped_name
from skipstone.checkpoint.multimodal import is_vision_tensor, text_name
from skipstone.checkpoint.peft.config import (
    MERGE_WITH_PEFT,
    SAVE_AGAIN,
    AdapterConfig,
    ModuleSettings,
)
from skipstone.checkpoint.peft.files import AdapterFiles, AdapterTensors
from skipstone.checkpoint.stored import StoredTensor
from skipstone.checkpoint.vision_names import vision_entry, vision_name
from skipstone.errors import ModelError

if TYPE_CHECKING:
    from numpy.typing import NDArray

EMBEDDING, LM_HEAD = "model.embed_tokens.weight", "lm_head.weight"
MAX_RANK = 4096

Shape: TypeAlias = tuple[int, ...]
_Reader: TypeAlias = Callable[[], "NDArray[Any]"]

# A file that was saved from a raw state dict still has the adapter's name, "default".
_LORA_PART = re.compile(
    r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?"
)
_TOKEN_ROWS = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta(?:\.default)?")
_FROZEN = re.compile(r"(?:\.token_adapter)?\.(?:base_layer|original_module)(?=\.)")
_TRAINED = re.compile(r"\.modules_to_save(?:\.default)?(?=\.)")
_MAX_NAME_CHARS = 512
# Before this version, PEFT took the stacked experts' outputs for their inputs.
_EXPERTS_TRANSPOSED_BEFORE = (0, 19)


class Base(NamedTuple):
    """What must be known of the model that an adapter is read for."""

    name: str
    model_type: object
    tied: bool  # Whether its LM head is its embedding.
    shape: Callable[[str], Shape | None]  # Of a tensor, or None if it has none of that name.


@dataclass(frozen=True)
class LowRank:
    """A matrix W becomes W + scale B A. With DoRA, its rows are then given new lengths."""

    rank: int
    scale: float
    a: _Reader  # [rank, columns]
    b: _Reader  # [rows, rank]
    lengths: _Reader | None = None
    is_embedding: bool = False  # Then the lengths are those of its columns.


class PeftAdapter:
    """Opening one checks it against its base, and reads no weights.

    It has the weights for the language model, or else with `tower` those for the vision tower.
    """

    def __init__(self, files: AdapterFiles, base: Base, tower: bool = False) -> None:
        self.files, self.config, self._base = files, AdapterConfig(files.config), base
        self.tensors = AdapterTensors(files)
        self.adapts_tower = False
        self._name = vision_name if tower else text_name
        # Each of these applies to what those before it have made of a tensor.
        self.replaced: dict[str, StoredTensor] = {}
        self.token_rows: dict[str, tuple[list[int], StoredTensor]] = {}
        self.updates: dict[str, LowRank] = {}
        self.added_biases: dict[str, tuple[float, StoredTensor]] = {}  # With their scales.
        # Those of `replaced` that were saved without being trained, as an embedding often is.
        self.untrained: set[str] = set()
        # A stack of experts is read once for all of them.
        self._read = lru_cache(maxsize=4)(self.tensors.floats)

        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        whole: dict[str, StoredTensor] = {}
        for key, tensor in self.tensors.stored.items():
            if len(key) > _MAX_NAME_CHARS or not key.isprintable():
                raise self._damaged(f"has a tensor with the name {key!r:.80}")
            name = unwrapped_name(key)
            self.adapts_tower |= is_vision_tensor(name)
            if is_vision_tensor(name) != tower:
                continue
            part = _LORA_PART.fullmatch(name)
            owner, place = (modules[part[1]], part[2] + (part[3] or "")) if part else (whole, name)
            if owner.setdefault(place, tensor) is not tensor:
                raise self._damaged(f"has {key} under two names")
        self._add_whole_tensors(whole)
        self._add_modules(modules)
        if not (tower or self.updates or self.replaced or self.token_rows):
            raise self._damaged("has no weights for the language model")

    def shape(self, name: str) -> Shape | None:
        """Of a tensor of the adapted model, whose vocabulary may have another size."""
        if name in self.replaced:
            return self.replaced[name].shape
        return self._base.shape(EMBEDDING if name == LM_HEAD and self._base.tied else name)

    def _add_whole_tensors(self, tensors: Mapping[str, StoredTensor]) -> None:
        token_rows = {name: found[1] for name in tensors if (found := _TOKEN_ROWS.fullmatch(name))}
        trained: dict[str, StoredTensor] = {}
        for key in (key for key in tensors if key not in token_rows):
            name = _TRAINED.sub("", _FROZEN.sub("", key))
            saved = any(f"{module}." in name for module in self.config.modules_to_save)
            is_trained = _TRAINED.search(key) or (saved and not _FROZEN.search(key))
            name, tensor = vision_entry(text_name(name), tensors[key])
            (trained if is_trained else self.replaced)[name] = tensor
        # `modules_to_save` trains a copy of a module, so only that one unties the LM head.
        self._share(self.replaced)
        if self.config.ensures_tying:
            self._share(trained)
        self.untrained = self.replaced.keys() - trained.keys()
        self.replaced |= trained
        experts = dict(unstack_experts(self.replaced, self._base.model_type))
        stacks = {name.rsplit(".", 3)[0] for name in experts}
        kept = {n: t for n, t in self.replaced.items() if n.rpartition(".")[0] not in stacks}
        self.replaced = kept | experts
        self._check_replaced()

        for key, module in token_rows.items():
            name, indices = text_name(f"{module}.weight"), self.config.token_indices(module)
            rows, columns = self._matrix_shape(name)
            self._expect(name, tensors[key], (len(indices), columns))
            if max(indices) >= rows:
                raise self._misfit(f"it trains the token {max(indices)}, which {name} lacks")
            self.token_rows[name] = (indices, tensors[key])
        self._share(self.token_rows)

    def _share(self, changes: dict[str, Any]) -> None:
        """Makes a change to one of two tied tensors a change to both."""
        for name, other in ((EMBEDDING, LM_HEAD), (LM_HEAD, EMBEDDING)):
            if self._base.tied and name in changes:
                changes.setdefault(other, changes[name])

    def _check_replaced(self) -> None:
        for name, tensor in self.replaced.items():
            resizable = name in (EMBEDDING, LM_HEAD)
            if (shape := self._base.shape(EMBEDDING if resizable else name)) is None:
                raise self._misfit(f"it has the tensor {name}, which is not the model's or LoRA's")
            self._expect(name, tensor, (*tensor.shape[:1], *shape[1:]) if resizable else shape)
        embedding, head = self.shape(EMBEDDING), self.shape(LM_HEAD)
        if {EMBEDDING, LM_HEAD} & self.replaced.keys() and embedding != head:
            raise self._misfit(
                f"with it the embedding has the shape {embedding} and the LM head {head}",
                "Save it with save_embedding_layers=True.",
            )

    def _add_modules(self, modules: Mapping[str, dict[str, StoredTensor]]) -> None:
        # `target_parameters` adapts a parameter and not a module, and patterns name it that way.
        names = {module: self._parameter(module, parts) for module, parts in modules.items()}
        settings = self.config.settings([names[module] or module for module in modules])
        if len(set(names.values()) - {None}) != sum(map(bool, names.values())):
            raise self._damaged("has two adapters for one stack of experts")
        for (module, parts), each in zip(modules.items(), settings, strict=True):
            if each.rank > MAX_RANK:
                raise self._refusal(f"has the rank {each.rank}, above the limit of {MAX_RANK}")
            parameter = names[module]
            if parameter and not parameter.endswith(".weight"):
                self._add_experts(parameter, parts, each)
                continue
            if not (each.targeted or parameter or self.config.ensures_tying):
                raise ModelError(
                    f"{self.files.weights} has weights for {module}, which {self.files.config} "
                    "does not target. Undo any edit to it, or remove those weights too."
                )
            self._add_matrix(self._name(f"{module}.weight"), parts, each)

    def _add_matrix(
        self, name: str, parts: dict[str, StoredTensor], settings: ModuleSettings
    ) -> None:
        (rank, scale, _), (rows, columns) = settings, self._matrix_shape(name)
        is_embedding = "embedding_A" in parts
        shapes: dict[str, Shape] = {"A": (rank, columns), "B": (rows, rank)}
        if is_embedding:
            shapes = {"embedding_A": (rank, rows), "embedding_B": (columns, rank)}
        if self.config.dora:
            shapes["magnitude_vector"] = (columns if is_embedding else rows,)
        if "B.bias" in parts and not self.config.dora:
            shapes["B.bias"] = (rows,)
            bias = name.removesuffix("weight") + "bias"
            if self.shape(bias) is None:
                raise self._refusal(
                    f"sets lora_bias, but the model has no {bias} to add it to", "Run it with PEFT."
                )
            self.added_biases[bias] = (scale, parts["B.bias"])
        self._check_parts(name, parts, shapes)
        read = {part: partial(self._read, tensor) for part, tensor in parts.items()}
        a, b = read.get("A"), read.get("B")
        if not (a and b):  # An embedding is stored as the transpose of a linear layer's weight.
            a, b = (partial(self._read, parts[f"embedding_{p}"].transposed()) for p in "BA")
        self.updates[name] = LowRank(rank, scale, a, b, read.get("magnitude_vector"), is_embedding)

    def _parameter(self, module: str, parts: Mapping[str, StoredTensor]) -> str | None:
        """The parameter that the weights are for, or None if they are for the module itself."""
        if self.config.targets_weight(module):
            return f"{module}.weight"
        owner = module.removesuffix(".base_layer")
        if not (owner.endswith(".experts") and {"A", "B"} <= parts.keys()):
            return None
        # Their names say only in which order PEFT wrapped them, but their shapes tell them apart.
        inner, hidden = self._matrix_shape(text_name(f"{owner}.0.up_proj.weight"))
        sides = {*parts["A"].shape[1:], *parts["B"].shape[:1]}
        return f"{owner}.{'gate_up_proj' if sides == {hidden, 2 * inner} else 'down_proj'}"

    def _add_experts(
        self, parameter: str, parts: dict[str, StoredTensor], settings: ModuleSettings
    ) -> None:
        """A is [experts, rank, inputs] and B [outputs, rank, experts], as two matrices."""
        (rank, scale, _), (owner, _, kind) = settings, text_name(parameter).rpartition(".")
        projections = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
        rows, columns = self._matrix_shape(f"{owner}.0.{projections[0]}.weight")
        count, outputs = 1, rows * len(projections)
        while self.shape(f"{owner}.{count}.{projections[0]}.weight"):
            count += 1
        is_gpt_oss = self._base.model_type == "gpt_oss"  # Its stacks are [inputs, outputs].
        if self.config.peft_version < _EXPERTS_TRANSPOSED_BEFORE and not is_gpt_oss:
            raise self._refusal("adapts stacked experts as PEFT did before version 0.19")
        shapes: dict[str, Shape] = {"A": (count * rank, columns), "B": (outputs, rank * count)}
        self._check_parts(parameter, parts, shapes)

        def part(of: str, index: tuple[slice, ...]) -> "NDArray[Any]":
            return self._read(parts[of])[index]

        for expert in range(count):
            a = partial(part, "A", (slice(expert * rank, (expert + 1) * rank),))
            for index, projection in enumerate(projections):
                own = slice(index * rows, (index + 1) * rows)
                if is_gpt_oss:  # The outputs of gate and up alternate.
                    own = slice(index, None, len(projections))
                b = partial(part, "B", (own, slice(expert, None, count)))
                self.updates[f"{owner}.{expert}.{projection}.weight"] = LowRank(rank, scale, a, b)

    def _check_parts(
        self, name: str, parts: Mapping[str, StoredTensor], shapes: Mapping[str, Shape]
    ) -> None:
        for part in sorted(parts.keys() ^ shapes.keys()):
            problem = "lacks" if part in shapes else "has, against its config,"
            raise self._damaged(f"{problem} the lora_{part} of {name}")
        (a, wanted), *_ = ((parts[part].shape, shape) for part, shape in shapes.items())
        if a != wanted and a[1:] == wanted[1:]:
            raise ModelError(
                f"{self.files.config} gives {name} another rank than {self.files.weights} does. "
                "Undo any edit to r or rank_pattern."
            )
        for part, shape in shapes.items():
            self._expect(f"lora_{part} of {name}", parts[part], shape)

    def _matrix_shape(self, name: str) -> Shape:
        if (shape := self.shape(name)) is None:
            raise self._misfit(f"it adapts {name}, which the model lacks")
        if len(shape) != 2:
            raise self._refusal(f"adapts {name}, which is neither a linear layer nor an embedding")
        return shape

    def _expect(self, name: str, tensor: StoredTensor, shape: Shape) -> None:
        if tensor.shape != shape:
            raise self._misfit(f"its {name} has the shape {list(tensor.shape)}, not {list(shape)}")

    def _misfit(self, how: str, remedy: str = "") -> ModelError:
        trained_on = f": it names {self.config.base!r:.200}" if self.config.base else ""
        return ModelError(
            f"The adapter in {self.files.config.parent} does not fit {self._base.name}: {how}. "
            + (remedy or f"Use the base that it was trained on{trained_on}.")
        )

    def _refusal(self, what: str, remedy: str = MERGE_WITH_PEFT) -> ModelError:
        return ModelError(f"The adapter in {self.files.config.parent} {what}. {remedy}")

    def _damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.files.weights} {how}. {SAVE_AGAIN}")
