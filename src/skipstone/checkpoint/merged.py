"""A base with a LoRA adapter merged into it, a matrix at a time as it is read."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.checkpoint.derived import marker_name, read_marker
from skipstone.checkpoint.multimodal import text_config
from skipstone.checkpoint.peft.adapter import EMBEDDING, LM_HEAD, Base, LowRank, PeftAdapter
from skipstone.checkpoint.peft.files import AdapterFiles
from skipstone.checkpoint.peft.strips import to_strips
from skipstone.checkpoint.source import FLOAT_TYPES, Encoding, TensorSource
from skipstone.errors import ModelError
from skipstone.graph.values import Tensor, View

if TYPE_CHECKING:
    from numpy.typing import NDArray

KIND = "lora"  # Of its derived folder.
_CHUNK_ROWS = 4096


def merged_parts(folder: Path) -> tuple[Path, AdapterFiles] | None:
    """The base's folder and the adapter, if this folder was derived from them."""
    if not (folder / marker_name(KIND)).is_file() or not (marker := read_marker(folder)):
        return None
    return Path(marker.settings["base"]), AdapterFiles(*marker.inputs[:2])


def describe_base(name: str, config: Mapping[str, Any], tensors: TensorSource) -> Base:
    tied = text_config(config).get("tie_word_embeddings") or not tensors.has(LM_HEAD)
    return Base(
        name,
        config.get("model_type"),
        bool(tied) and tensors.has(EMBEDDING),
        lambda tensor: tensors.shape(tensor) if tensors.has(tensor) else None,
    )


class MergedSource(TensorSource):
    """The sums are made in float32 and stay so, since rounding to bf16 would undo small updates."""

    MARKERS = (marker_name(KIND),)

    def __init__(
        self,
        folder: Path,
        files: AdapterFiles,
        base: Base,
        source: TensorSource,
        tower: bool = False,
    ) -> None:
        self.folder, self.files = folder, [*files, *source.files]
        self.adapter = adapter = PeftAdapter(files, base, tower)
        self._base, self._tied = source, base.tied
        self.quantization_name = source.quantization_name
        self._summed = {*adapter.token_rows, *adapter.updates, *adapter.added_biases}
        self._changed = {*self._summed, *adapter.replaced}
        self._column_factors: dict[str, NDArray[Any]] = {}

    @staticmethod
    def find_files(folder: Path, with_vision: bool = False) -> list[Path]:
        marker = read_marker(folder)
        return marker.inputs if marker else []

    @property
    def unties_head(self) -> bool:
        """Whether the LM head was the embedding, and now differs from it."""
        adapter = self.adapter
        changes: tuple[Mapping[str, object], ...] = (
            adapter.replaced,
            adapter.token_rows,
            adapter.updates,
        )
        return self._tied and any(each.get(EMBEDDING) != each.get(LM_HEAD) for each in changes)

    def has(self, name: str) -> bool:
        return self._base.has(name) or (name == LM_HEAD and self.unties_head)

    def shape(self, name: str) -> tuple[int, ...]:
        return self.adapter.shape(name) or self._base.shape(name)

    def encoding(self, tensor: Tensor) -> Encoding:
        name, shape = tensor.source.name, tensor.source.shape
        if (stored := self.adapter.replaced.get(name)) is None:
            encoding = self._base.encoding(self._in_base(tensor))
        elif stored.shape == shape:
            encoding = FLOAT_TYPES.get(stored.dtype.lower(), "f32")
        else:
            raise ModelError(
                f"The tensor {name} in {stored.file} has the shape {list(stored.shape)}, but the "
                f"base's config.json implies {list(shape)}. Use the base that it was trained on."
            )
        return "f32" if name in self._summed else encoding

    def read(self, tensor: Tensor, rows: slice = slice(None)) -> "NDArray[Any]":
        import numpy as np

        view = tensor.source
        if view.name not in self._changed:
            return self._base.read(self._in_base(tensor), rows)
        self.encoding(tensor)
        wanted = np.array((range(view.shape[0]) if view.rows is None else view.rows)[rows], np.intp)
        first, end = (int(wanted.min()), int(wanted.max()) + 1) if len(wanted) else (0, 1)
        values = self._merge(view, range(first, end))
        if (update := self.adapter.updates.get(view.name)) and update.lengths:
            values *= self._dora_factors(view, update, values, range(first, end))
        if not np.array_equal(wanted, np.arange(first, end)):
            values = values[wanted - first]
        return values.astype("float32") + view.offset if view.offset else values

    def read_integers(self, name: str) -> "NDArray[Any]":
        return self._base.read_integers(name)

    def block_format(self, tensor: Tensor) -> BlockFormat | None:
        changed = tensor.source.name in self._changed
        return None if changed else self._base.block_format(self._in_base(tensor))

    def read_blocks(self, tensor: Tensor, rows: slice = slice(None)) -> BlockMatrix:
        return self._base.read_blocks(self._in_base(tensor), rows)

    def converted_type(self, tensor: Tensor) -> str | None:
        """Rounding a sum to the base's few bits again would lose most of the adapter."""
        name, original = tensor.source.name, self._in_base(tensor)
        if name in self.adapter.replaced:
            return None
        converted = self._base.converted_type(original)
        if name in self._changed and (converted or self._base.block_format(original)):
            return "adapted"
        return converted

    def verify(self) -> None:
        self._base.verify()

    def _in_base(self, tensor: Tensor) -> Tensor:
        view = tensor.source
        if view.name != LM_HEAD or not self._tied:
            return tensor
        return Tensor(tensor.name, tensor.shape, view=View(EMBEDDING, view.shape, view.rows))

    def _merge(self, view: View, rows: range) -> "NDArray[Any]":
        """Consecutive rows of a stored tensor, with all of the adapter but DoRA's lengths."""
        import skipstone._core as _core

        adapter, name, own = self.adapter, view.name, slice(rows.start, rows.stop)
        if stored := adapter.replaced.get(name):
            values = adapter.tensors.load(stored.rows(rows))
        else:
            values = self._base.read(self._in_base(Tensor(name, view.shape)), own)
        if name in self._summed or values.dtype == "float64":
            values = values.astype("float32", order="C")
        if name in adapter.token_rows:
            indices, trained = adapter.token_rows[name]
            for index, row in zip(indices, adapter.tensors.floats(trained), strict=True):
                if index in rows:
                    values[index - rows.start] = row
        if update := adapter.updates.get(name):
            _core.add_product(values, update.b()[own], to_strips(update.a().T), update.scale)
        if name in adapter.added_biases:
            scale, bias = adapter.added_biases[name]
            values += scale * adapter.tensors.floats(bias)[own]
        return values

    def _dora_factors(
        self, view: View, update: LowRank, merged: "NDArray[Any]", rows: range
    ) -> "NDArray[Any]":
        """What gives the merged rows, or an embedding's columns, their trained lengths."""
        assert update.lengths
        if not update.is_embedding:
            lengths = update.lengths()[rows.start : rows.stop]
            return _to_length(lengths, _sum_of_squares(merged, axis=1))[:, None]
        if view.name not in self._column_factors:
            every = range(view.shape[0])
            chunks = (
                self._merge(view, every[at : at + _CHUNK_ROWS]) for at in every[::_CHUNK_ROWS]
            )
            squares = sum(_sum_of_squares(chunk, axis=0) for chunk in chunks)
            self._column_factors[view.name] = _to_length(update.lengths(), squares)
        return self._column_factors[view.name]


def _sum_of_squares(matrix: "NDArray[Any]", axis: int) -> Any:
    """In an order that is the same on every machine."""
    return (matrix.astype("float64") ** 2).sum(axis)


def _to_length(lengths: "NDArray[Any]", squares: Any) -> "NDArray[Any]":
    import numpy as np

    factors: NDArray[Any] = lengths / np.sqrt(np.where(squares > 0, squares, 1))
    return factors.astype(np.float32)
