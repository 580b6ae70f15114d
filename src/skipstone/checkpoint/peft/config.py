"""adapter_config.json. Each key that would change the result is honoured, or refused by name."""

import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from skipstone.checkpoint.files import read_json
from skipstone.checkpoint.peft.patterns import first_matches
from skipstone.errors import ModelError

logger = logging.getLogger("skipstone")

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and use the model that this gives."
SAVE_AGAIN = "Save or download the adapter again."
_MAX_CONFIG_BYTES = 16 * 2**20  # Patterns may name every module, and a list every token.

# Variants of LoRA whose forward pass is not W x + B A x, by the key that turns each on.
_VARIANTS = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "megatron_config": "Megatron's layers",
    "monteclora_config": "MonteCLoRA",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
    "velora_config": "VeLoRA",
}
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config")
# Any other initialization, such as PiSSA's, also changes the base's weights, which are not saved.
_PLAIN_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
_OTHER_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION")
_READ_KEYS = (
    "alpha_pattern base_model_name_or_path ensure_weight_tying exclude_modules init_lora_weights "
    "layers_to_transform lora_alpha modules_to_save peft_type peft_version r rank_pattern revision "
    "target_modules target_parameters task_type trainable_token_indices use_dora use_rslora"
)
# These matter only in training, or say what the tensors' names say too.
_NEUTRAL_KEYS = (
    "astra_config auto_mapping bias corda_config eva_config fan_in_fan_out inference_mode "
    "layers_pattern loftq_config lora_bias lora_dropout lora_ga_config megatron_core merge_weights "
    "qalora_group_size runtime_config"
)
_KNOWN_KEYS = {*_VARIANTS, *_READ_KEYS.split(), *_NEUTRAL_KEYS.split()}

_Selector: TypeAlias = str | list[str]  # A regex, or names' last parts.


class ModuleSettings(NamedTuple):
    rank: int
    scale: float
    targeted: bool


class AdapterConfig:
    def __init__(self, file: Path) -> None:
        self.file = file
        if file.is_file() and file.stat().st_size > _MAX_CONFIG_BYTES:
            raise ModelError(f"{file} is larger than {_MAX_CONFIG_BYTES >> 20} MiB. {SAVE_AGAIN}")
        self._values = read_json(file, SAVE_AGAIN)
        self._refuse_unsupported()
        self.base: str = self._get("base_model_name_or_path", str, "")
        self.revision: str = self._get("revision", str, "")
        self.dora: bool = self._get("use_dora", bool, False)
        self.ensures_tying: bool = self._get("ensure_weight_tying", bool, False)
        self.modules_to_save = self._items("modules_to_save", str)
        self._parameters = self._items("target_parameters", str)
        version = re.match(r"(\d{1,9})\.(\d{1,9})", self._get("peft_version", str, ""))
        self.peft_version = tuple(map(int, version.groups())) if version else (0, 0)

    def targets_weight(self, module: str) -> bool:
        """Whether `target_parameters` names the module's weight, as it must for most routers."""
        return _lists(self._parameters, f"{module}.weight")

    def settings(self, modules: Sequence[str]) -> list[ModuleSettings]:
        """For each module, by the name that it had in PEFT."""
        targets, excluded = self._selector("target_modules"), self._selector("exclude_modules")
        ranks, alphas = self._get("rank_pattern", dict, {}), self._get("alpha_pattern", dict, {})
        groups = [[each] if isinstance(each, str) else [] for each in (targets, excluded)]
        groups += [[rf"(.*\.)?({key})" for key in keys] for keys in (ranks, alphas)]
        try:
            matches = first_matches(groups, modules)
        except ValueError as error:
            raise ModelError(
                f"In {self.file}, a regular expression in target_modules, exclude_modules, "
                f"rank_pattern or alpha_pattern cannot be used ({error}). Correct it."
            ) from None
        rank_of = [self._rank("rank_pattern", rank) for rank in ranks.values()]
        alpha_of = [self._alpha("alpha_pattern", alpha) for alpha in alphas.values()]
        usual_rank = self._rank("r", self._values.get("r", 8))
        usual_alpha = self._alpha("lora_alpha", self._values.get("lora_alpha", 8))
        rslora, layers = self._get("use_rslora", bool, False), self._layers()

        found = []
        for name, target, exclusion, r, alpha in zip(modules, *matches, strict=True):
            rank = usual_rank if r is None else rank_of[r]
            scale = usual_alpha if alpha is None else alpha_of[alpha]
            scale /= math.sqrt(rank) if rslora else rank
            targeted = target is not None or _lists(targets, name) or not targets
            if layers and isinstance(targets, list) and name not in targets:
                index = re.search(r"\.(\d{1,9})\.", name)
                targeted &= index is not None and int(index[1]) in layers
            targeted &= exclusion is None and not _lists(excluded, name)
            found.append(ModuleSettings(rank, scale, targeted))
        return found

    def token_indices(self, module: str) -> list[int]:
        """The rows of an embedding or an LM head that were trained as "trainable tokens"."""
        key = "trainable_token_indices"
        indices = self._values.get(key)
        if isinstance(indices, dict):
            indices = next((v for name, v in indices.items() if module.endswith(name)), None)
        if not isinstance(indices, list) or not all(type(i) is int and i >= 0 for i in indices):
            raise self._invalid(key, f"a list of the token ids that {module} has rows for")
        return indices

    def _refuse_unsupported(self) -> None:
        values, file = self._values, self.file
        if (kind := values.get("peft_type")) is None:
            raise ModelError(
                f"{file} has no peft_type, so PEFT did not write it. Convert the adapter to PEFT's "
                "format, or merge it into its base with the tool that trained it."
            )
        if kind != "LORA":
            raise ModelError(
                f"{file} has the peft_type {kind!r:.40}, and only LORA is supported. If its method "
                "allows that, merge it with PEFT's merge_and_unload()."
            )
        if (task := values.get("task_type")) in _OTHER_TASKS:
            raise ModelError(
                f"{file} has the task_type {task}. Use an adapter that was trained to generate "
                "text: CAUSAL_LM."
            )
        if (init := values.get("init_lora_weights")) not in _PLAIN_INITS:
            raise ModelError(
                f"{file} has init_lora_weights {init!r:.40}, so the adapter fits only a base that "
                "this initialization has changed. Save it as plain LoRA, with save_pretrained("
                "path_initial_model_for_weight_conversion=...), or merge it with PEFT. If the base "
                "that you give is the changed one, set init_lora_weights to true."
            )
        unknown = [key for key, value in values.items() if value and key not in _KNOWN_KEYS]
        # This is how PEFT names its variants' keys. Trainers add others, such as learning rates.
        newer = [key for key in unknown if key.startswith("use_") or key.endswith("_config")]
        for key in (*filter(values.get, _VARIANTS), *newer):
            variant = _VARIANTS.get(key, "an unknown variant of LoRA")
            remedy = "Run it with PEFT." if key in _UNMERGEABLE else MERGE_WITH_PEFT
            raise ModelError(f"{file} sets {key!r:.80}: {variant} is not supported. {remedy}")
        if unknown:
            logger.warning(
                "%a has keys that are not PEFT's and have no effect: %.200a.", str(file), unknown
            )

    def _selector(self, key: str) -> _Selector:
        value = self._values.get(key)
        if not isinstance(value, str):
            return self._items(key, str)
        return [] if value.lower() in ("", "all-linear") else value

    def _layers(self) -> set[int]:
        key = "layers_to_transform"
        return (
            {self._values[key]} if type(self._values.get(key)) is int else {*self._items(key, int)}
        )

    def _rank(self, key: str, value: object) -> int:
        if type(value) is not int or not 0 < value < 2**31:
            raise self._invalid(key, "a positive integer for each module")
        return value

    def _alpha(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not abs(value) < 1e9:
            raise self._invalid(key, "a number below 1e9 for each module")
        return float(value)

    def _items(self, key: str, kind: type) -> list[Any]:
        items: list[Any] = self._get(key, list, [])
        if not all(type(item) is kind for item in items):
            raise self._invalid(key, f"a list of values of the type {kind.__name__}")
        return items

    def _get(self, key: str, kind: type, default: object) -> Any:
        if (value := self._values.get(key)) is None:
            return default
        if not isinstance(value, kind):
            raise self._invalid(key, f"a value of the type {kind.__name__}")
        return value

    def _invalid(self, key: str, wanted: str) -> ModelError:
        return ModelError(
            f"In {self.file}, {key} must give {wanted}, but is {self._values.get(key)!r:.80}. "
            "Correct it, or save the adapter again."
        )


def _lists(selector: _Selector, module: str) -> bool:
    return isinstance(selector, list) and any(f".{module}".endswith(f".{end}") for end in selector)
