"""Integer codes, as GPTQ, AWQ and compressed-tensors store them."""

from skipstone.checkpoint.schemes.config import Scheme
from skipstone.checkpoint.schemes.matrix import (
    SCALE_TYPES,
    Array,
    CodedMatrix,
    Layer,
    ceil_div,
    find_block,
    unpack,
)
from skipstone.checkpoint.schemes.scales import ScaleGrid

_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # Which nibble of a word holds each of its eight outputs.


class _TransposedMatrix(CodedMatrix):
    """GPTQ and AWQ both store scales [groups, outputs], and qzeros packed along the outputs."""

    def __init__(self, layer: Layer, scheme: Scheme) -> None:
        super().__init__(layer)
        self._scales = layer.require("scales", SCALE_TYPES, None, None)
        groups, outputs = self._scales.shape
        self._qzeros = layer.require("qzeros", ["I32"], groups, None)
        self._qweight = layer.require("qweight", ["I32"], None, None)
        self.bits, rest = divmod(32 * self._qzeros.shape[1], outputs)
        if rest or self.bits not in scheme.bits:
            raise layer.misshapen("qzeros")
        self.shape = outputs, self._count_inputs(outputs)
        if (block := find_block(self.shape, (outputs, groups), scheme.blocks)) is None:
            raise layer.misshapen("scales")
        self.group, self.scale_type = block[1], SCALE_TYPES[self._scales.dtype]

    def scales(self, rows: range) -> Array:
        return self.layer.load(self._scales.transposed().rows(rows))

    def _count_inputs(self, outputs: int) -> int:
        raise NotImplementedError


class GptqMatrix(_TransposedMatrix):
    """qweight is [inputs * bits / 32, outputs]: each of its columns is a stream of codes."""

    def __init__(self, layer: Layer, scheme: Scheme) -> None:
        super().__init__(layer, scheme)
        self._minus_one = scheme.zero_points_minus_one
        self.has_zero_points = not scheme.symmetric
        self.zero = 2 ** (self.bits - 1) if scheme.symmetric else 0
        self.runs_as_stored = not scheme.reordered or self.group >= self.shape[1]
        if not self.runs_as_stored:
            layer.require("g_idx", ("I32", "I64"), self.shape[1])
        self.title = "GPTQ" if self.runs_as_stored else "GPTQ with desc_act"

    def codes(self, rows: range) -> Array:
        if not self.has_zero_points and (self.zero_points(rows) != self.zero).any():
            raise self.layer.error(
                f"its zero points are not all {self.zero}, as sym in config.json implies",
                "Correct sym or checkpoint_format in quantization_config",
            )
        words = self.layer.load(self._qweight.transposed().rows(rows))
        return unpack(words, self.bits, self.shape[1])

    def zero_points(self, rows: range) -> Array:
        words, mask = self.layer.load(self._qzeros).view("u4"), 2**self.bits - 1
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next. Only
        # with 3 bits does it subtract from each by itself.
        if self._minus_one and self.bits != 3:
            words += (2**32 - 1) // mask
        points = unpack(words, self.bits, rows.stop)[:, rows.start :].T
        return (points + 1) & mask if self._minus_one and self.bits == 3 else points

    def _count_inputs(self, outputs: int) -> int:
        inputs, rest = divmod(32 * self._qweight.shape[0], self.bits)
        if rest or self._qweight.shape[1] != outputs:
            raise self.layer.misshapen("qweight")
        return inputs


class AwqMatrix(_TransposedMatrix):
    """qweight is [inputs, outputs / 8], packed as qzeros is."""

    title = "AWQ"
    has_zero_points = True

    def codes(self, rows: range) -> Array:
        return self._unpack_outputs("qweight", rows)

    def zero_points(self, rows: range) -> Array:
        return self._unpack_outputs("qzeros", rows)

    def _unpack_outputs(self, part: str, rows: range) -> Array:
        import numpy as np

        wanted = range(rows.start // 8, ceil_div(rows.stop, 8))
        words = self.layer.load(self.layer.require(part, ["I32"]).transposed().rows(wanted))
        codes = np.empty((8 * len(words), words.shape[1]), np.uint8)
        for output, nibble in enumerate(_AWQ_NIBBLES):
            codes[output::8] = (words >> 4 * nibble) & 15
        return codes[rows.start % 8 :][: len(rows)]

    def _count_inputs(self, outputs: int) -> int:
        if 8 * self._qweight.shape[1] != outputs:
            raise self.layer.misshapen("qweight")
        return self._qweight.shape[0]


class CompressedMatrix(CodedMatrix):
    """compressed-tensors' signed integers: an int8 weight, or streams of codes in weight_packed.

    Packed codes and zero points have 2^(bits - 1) added. Here the others get it too.
    """

    def __init__(self, layer: Layer, scheme: Scheme, inputs: int | None) -> None:
        """A packed row's length does not tell its bits, so `inputs` says what is expected."""
        super().__init__(layer)
        if layer.get("weight_packed"):
            self._weight = layer.require("weight_packed", ["I32"], None, None)
            outputs, words = self._weight.shape
            inputs = inputs or int(layer.load(layer.require("weight_shape", ("I32", "I64"), 2))[1])
            self.bits = next((n for n in scheme.bits if ceil_div(inputs * n, 32) == words), 0)
            if not self.bits:
                raise layer.misshapen("weight_packed")
        else:
            self._weight = layer.require("weight", ["I8"], None, None)
            (outputs, inputs), self.bits = self._weight.shape, max(scheme.bits, default=8)
        self.shape = outputs, inputs
        self._grid = ScaleGrid(layer, "weight_scale", SCALE_TYPES, self.shape, scheme.blocks)
        self.group, self.scale_type = self._grid.block[1], SCALE_TYPES[self._grid.stored.dtype]
        self._zero_points = layer.get("weight_zero_point")
        if self._zero_points and self._zero_points.dtype == "I32":
            words = ceil_div(outputs * self.bits, 32)
            layer.require("weight_zero_point", ["I32"], words, ceil_div(inputs, self.group))
        elif self._zero_points:
            layer.require("weight_zero_point", ["I8"], *self._grid.stored.shape)
        self.has_zero_points = self._zero_points is not None
        self.zero = 0 if self.has_zero_points else 2 ** (self.bits - 1)
        self.runs_as_stored = layer.get("weight_g_idx") is None
        self.title = f"INT{self.bits}" + ("" if self.runs_as_stored else " with actorder")

    def codes(self, rows: range) -> Array:
        stored = self.layer.load(self._weight.rows(rows))
        if self._weight.dtype == "I32":
            return unpack(stored, self.bits, self.shape[1])
        return self._unsigned(stored)

    def scales(self, rows: range) -> Array:
        return self._grid.read(rows)

    def zero_points(self, rows: range) -> Array:
        assert self._zero_points
        if self._zero_points.dtype == "I8":
            return self._unsigned(self._grid.read(rows, self._zero_points))
        words = self.layer.load(self._zero_points.transposed())
        return unpack(words, self.bits, rows.stop)[:, rows.start :].T

    def _unsigned(self, signed: Array) -> Array:
        codes: Array = signed.view("u1") + 2 ** (self.bits - 1)
        if codes.max(initial=0) > 2**self.bits - 1:
            raise self.layer.error(f"it has values that do not fit in {self.bits} bits")
        return codes
