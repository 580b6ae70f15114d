"""The arrays that a packed encoder consists of, known before any weight is read."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from skipstone.checkpoint.fingerprint import fingerprint
from skipstone.checkpoint.overlay import OverlaySource
from skipstone.checkpoint.source import TensorSource
from skipstone.errors import ConfigError
from skipstone.graph.encoder.plan import EncoderPlan
from skipstone.graph.values import Tensor
from skipstone.quantize.layout import WeightLayout
from skipstone.quantize.lookup_table import FloatTable, LookupTable, QuantizedTable
from skipstone.types import Quantization

# Raise it whenever the same encoder would pack to other bytes. Decoders' files are then kept.
ENCODER_VERSION = 2
# In q8, a table with more rows is quantized: a vocabulary, but not positions or token types.
_MAX_FLOAT_ROWS = 2**14
# A smaller table is kept in memory whole, so that no text waits for the disk.
_SPARSE_BYTES = 2**26


class EncoderLayout(WeightLayout):
    """Checks that every tensor is present. Any that are quantized already are read as floats."""

    def __init__(
        self,
        tensors: TensorSource,
        arrays: Mapping[str, NDArray[Any]],
        plan: EncoderPlan,
        quantization: Quantization | None,
        part: str = "",
    ) -> None:
        if quantization not in (None, "q8", "none"):
            raise ConfigError(
                f"An encoder cannot run as {quantization}. Its speed is set by arithmetic and not "
                "by reading weights, so fewer bits would only lose accuracy. Ask for q8, which is "
                "the default, or none."
            )
        self._overlay = OverlaySource(tensors, arrays)
        super().__init__(self._overlay, quantization or "q8", plan.linears, plan.vectors)
        self.plan, self.part = plan, part
        for tensor in plan.tensors():
            self.tensors.encoding(tensor)
        tables = sorted(map(self._table, plan.lookup_tables), key=lambda table: table.nbytes)
        self.lookup_tables = {table.tensor: table for table in tables}

    @cached_property
    def fingerprint(self) -> str:
        settings = [ENCODER_VERSION, repr(self.plan), self._overlay.digests()]
        return fingerprint(settings, self.tensors.files)

    @property
    def sparse_tables(self) -> list[LookupTable]:
        return [table for table in self.lookup_tables.values() if table.nbytes > _SPARSE_BYTES]

    def _table(self, tensor: Tensor) -> LookupTable:
        if self.quantization == "q8" and tensor.shape[0] > _MAX_FLOAT_ROWS:
            return QuantizedTable(self.tensors, tensor, "q8")
        return FloatTable(self.tensors, tensor)
