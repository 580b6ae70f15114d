"""Where each tensor of the original checkpoint is in a GGUF file, and how it was changed."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from skipstone.checkpoint.gguf import names, rope
from skipstone.checkpoint.gguf.header import TensorInfo, damaged_error
from skipstone.checkpoint.gguf.sizes import LINEAR
from skipstone.errors import ModelError

_LAYER = re.compile(r"blk\.(0|[1-9]\d{0,4})\.(.+)", re.ASCII)
_OLLAMA_HEAD_LAYER = "mtp.layers.0."
_INTERLEAVED_ROPE = ("llama", "ministral3")
_NORMS_PLUS_ONE = ("gemma2", "gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


class Stored(NamedTuple):
    """A row is one item of the first dimension of `shape`: for a vector, one number."""

    info: TensorInfo
    shape: tuple[int, ...]
    first: int = 0  # How many rows of `info` come before this tensor's.
    order: Callable[[int], int] | None = None  # For each row, which of the stored rows it is.
    column_runs: Sequence[int] | None = None  # The same, for columns in runs of equal width.
    added: float = 0.0  # The converter added this to each value,
    negative_exp: bool = False  # or stored -exp(value).


def map_tensors(
    config: Mapping[str, Any], infos: Iterable[TensorInfo], name: str
) -> dict[str, Stored]:
    """By transformers' names. A tensor with no place in the model is refused, never ignored."""
    mapper = _Mapper(config, name)
    return {key: stored for info in infos for key, stored in mapper.translate(info)}


class _Mapper:
    def __init__(self, config: Mapping[str, Any], name: str) -> None:
        self._config, self._name = config, name
        self._family: str = config["model_type"]
        self._layers: int = config["num_hidden_layers"]
        self._names = names.LAYERS[self._family]
        self._outer = names.OUTER | (names.GEMMA4_OUTER if self._family == "gemma4_text" else {})
        kinds = enumerate(config.get("layer_types", ()))
        self._linear = {layer for layer, kind in kinds if kind == LINEAR}

    def translate(self, info: TensorInfo) -> Iterator[tuple[str, Stored]]:
        whole, match = Stored(info, info.shape), _LAYER.fullmatch(info.name)
        if name := self._outer.get(info.name):
            yield name, self._undo(name, whole)
        elif match and int(match[1]) < self._layers:
            for name, stored in self._layer(match[2], whole, int(match[1])):
                yield f"model.layers.{match[1]}.{name}", self._undo(name, stored)
        elif match and int(match[1]) == self._layers and self._linear:
            for name, stored in self._prediction_head(match[2], whole):
                yield name, self._undo(name, stored)
        elif info.name.startswith(_OLLAMA_HEAD_LAYER):  # Ollama's older files add no 1 to these.
            part = info.name.removeprefix(_OLLAMA_HEAD_LAYER)
            if part.startswith("mlp.experts."):
                yield info.name, whole
            else:
                yield from self._prediction_head(part, whole)
        elif info.name.startswith("mtp."):
            yield info.name.replace("shared_head.norm", "norm"), whole
        elif info.name not in (rope.FREQS, rope.LONG, rope.SHORT):
            raise self._unknown(info)

    def _prediction_head(self, part: str, whole: Stored) -> Iterator[tuple[str, Stored]]:
        if part in names.PREDICTION_HEAD:
            yield names.PREDICTION_HEAD[part], whole
        elif not part.startswith("nextn."):  # Copies of the model's embedding and head.
            for name, stored in self._layer(part, whole, self._layers):
                yield _OLLAMA_HEAD_LAYER + name, stored

    def _layer(self, part: str, whole: Stored, layer: int) -> Iterator[tuple[str, Stored]]:
        """Takes apart stacked experts and fused projections."""
        module, _, suffix = part.rpartition(".")
        if module == "ffn_gate_inp_shexp":  # A matrix of one row, which is stored as a vector.
            whole = whole._replace(shape=(1, *whole.shape)[-2:])
        experts = [whole]
        if module.endswith("_exps") and suffix != "scale":
            count, *shape = whole.shape
            if not shape or count != self._config.get("num_experts"):
                raise self._misshapen(whole.info)
            experts = [Stored(whole.info, (*shape,), at * shape[0]) for at in range(count)]
        rows, *rest = experts[0].shape
        parts = {f"{key}.{suffix}": n for key, n in self._fused(module, rows, layer).items()}
        parts = parts or {part: rows}
        if min(parts.values()) < 1 or sum(parts.values()) != rows:
            raise self._misshapen(whole.info)
        starts = accumulate(parts.values(), initial=0)
        for (key, width), start in zip(parts.items(), starts, strict=False):
            if key not in self._names:
                raise self._unknown(whole.info)
            for index, expert in enumerate(experts):
                stored = Stored(whole.info, (width, *rest), expert.first + start)
                yield self._names[key].format(index), stored

    def _fused(self, module: str, rows: int, layer: int) -> dict[str, int]:
        """The rows of each projection, if this is several that the checkpoint keeps apart."""
        config, linear = self._config, layer in self._linear
        if module == "attn_qkv" and not linear and "attn_q.weight" in self._names:
            heads = config.get("per_layer_config", {}).get(str(layer), config)
            kv = heads["num_key_value_heads"] * heads["head_dim"]
            return {"attn_q": rows - 2 * kv, "attn_k": kv, "attn_v": kv}
        if module == "ffn_gate_up_exps":
            return {"ffn_gate_exps": rows // 2, "ffn_up_exps": rows // 2}
        if module == "attn_qkv_gate" and linear:
            values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
            return {"attn_qkv": rows - values, "attn_gate": values}
        if module == "ssm_beta_alpha":
            return {"ssm_beta": rows // 2, "ssm_alpha": rows // 2}
        return {}

    def _undo(self, name: str, stored: Stored) -> Stored:
        if name == "lm_head.weight":  # Gemma 3's padding rows are cut from the embedding alone.
            rows, *rest = stored.shape
            return stored._replace(shape=(min(rows, self._config["vocab_size"]), *rest))
        if name.startswith("linear_attn."):
            return self._undo_linear_attention(name.split(".")[1], stored)
        if self._family in _NORMS_PLUS_ONE and ("norm." in name or "pre_fc_norm" in name):
            return stored._replace(added=1.0)
        if self._family in _INTERLEAVED_ROPE and ("q_proj" in name or "k_proj" in name):
            rows, dim = stored.shape[0], self._config["head_dim"]
            if rows % dim:
                raise self._misshapen(stored.info)
            return stored._replace(order=partial(_interleaved, dim))
        return stored

    def _undo_linear_attention(self, part: str, stored: Stored) -> Stored:
        """The checkpoint groups value heads by key head. GGUF cycles through the key heads."""
        keys, values = (self._config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        dim, (rows, *rest) = self._config["linear_value_head_dim"], stored.shape
        if part == "conv1d":
            stored = stored._replace(shape=(rows, 1, *rest[-1:]))
        stored = stored._replace(negative_exp=part == "A_log")
        if part == "norm" or keys in (1, values) or not self._config["gguf_reorders_value_heads"]:
            return stored
        if part == "out_proj":
            if rest != [values * dim]:
                raise self._misshapen(stored.info)
            runs = [_cycled(keys, values, 1, 0, head) for head in range(values)]
            return stored._replace(column_runs=runs)
        width = dim if part in ("in_proj_qkv", "in_proj_z", "conv1d") else 1
        if rows < values * width:
            raise self._misshapen(stored.info)
        return stored._replace(order=partial(_cycled, keys, values, width, rows - values * width))

    def _misshapen(self, info: TensorInfo) -> ModelError:
        how = f"the shape {list(info.shape)} of {info.name!r:.80} does not fit its settings"
        return damaged_error(self._name, how)

    def _unknown(self, info: TensorInfo) -> ModelError:
        return ModelError(
            f"{self._name} has the tensor {info.name!r:.80}, for which its architecture has no "
            "place here, so it would not run correctly. Choose another file of the model."
        )


def _interleaved(dim: int, row: int) -> int:
    """The converter interleaves the two halves of each head."""
    half, at = divmod(row % dim, dim // 2)
    return row - row % dim + 2 * at + half


def _cycled(keys: int, values: int, width: int, start: int, row: int) -> int:
    """The value heads begin at the row `start`, and each has `width` rows."""
    if row < start:
        return row
    head, at = divmod(row - start, width)
    key, member = divmod(head, values // keys)
    return start + (member * keys + key) * width + at
