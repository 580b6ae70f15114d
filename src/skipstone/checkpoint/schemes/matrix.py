"""What the schemes share: a matrix of codes, with a scale and perhaps a zero point for each group.

weight = scale * (value(code) - zero_point)
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from skipstone.checkpoint.blocks import BlockFormat, BlockMatrix
from skipstone.checkpoint.stored import StoredTensor
from skipstone.errors import ModelError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
ScaleType: TypeAlias = Literal["f16", "bf16", "f32", "e8m0"]

SCALE_TYPES: dict[str, ScaleType] = {"F16": "f16", "BF16": "bf16", "F32": "f32"}
_GROUP_MULTIPLE = 16  # What a `BlockFormat` requires.


class Layer:
    """The stored tensors of one linear layer, by the last part of their names."""

    def __init__(
        self,
        name: str,
        tensors: Mapping[str, StoredTensor],
        load: Callable[[StoredTensor], Array],
    ) -> None:
        self.name, self.load, self._tensors = name, load, tensors

    def get(self, part: str) -> StoredTensor | None:
        return self._tensors.get(f"{self.name}.{part}")

    def require(self, part: str, dtypes: Collection[str], *shape: int | None) -> StoredTensor:
        """With no `shape`, any will do. A size of None is any but 0."""
        if (stored := self.get(part)) is None:
            raise self.error(f"it has no {part}")
        if stored.dtype not in dtypes:
            raise self.error(f"its {part} is stored as {stored.dtype}, not {' or '.join(dtypes)}")
        sizes = zip(shape, stored.shape, strict=False)
        fits = len(shape) == len(stored.shape) and all(n in (None, size) for n, size in sizes)
        if 0 in stored.shape or (shape and not fits):
            raise self.misshapen(part)
        return stored

    def misshapen(self, part: str) -> ModelError:
        shape = list(self._tensors[f"{self.name}.{part}"].shape)
        return self.error(
            f"the shape {shape} of its {part} does not fit its other tensors and config.json"
        )

    def error(self, cause: str, remedy: str = "Undo any edit to config.json") -> ModelError:
        return ModelError(
            f"The quantized layer {self.name} cannot be read: {cause}. {remedy}, or download the "
            "model again."
        )


class CodedMatrix(ABC):
    """Making one checks the types and shapes of its tensors, and reads none of their values.

    Methods take an ascending range of rows with a step of 1, and give row-major arrays.
    """

    title: str  # For messages, such as "FP8".
    shape: tuple[int, int]
    bits: int
    group: int  # Inputs that share a scale. A row's last group may be shorter.
    scale_type: ScaleType
    zero = 0  # As in `BlockFormat`,
    table: tuple[int, ...] | None = None  # and so is this.
    has_zero_points = False
    runs_as_stored = True  # False if a `BlockFormat` cannot describe the codes or their groups.

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    @abstractmethod
    def codes(self, rows: range) -> Array:
        """uint8 [rows, inputs]"""

    @abstractmethod
    def scales(self, rows: range) -> Array:
        """[rows, groups], of `scale_type`."""

    def zero_points(self, rows: range) -> Array:
        """uint8 [rows, groups], if it `has_zero_points`."""
        raise NotImplementedError

    def values(self) -> Array:
        """What each code stands for, in float32."""
        import numpy as np

        return np.array(self.table or range(-self.zero, 2**self.bits - self.zero), np.float32)

    @cached_property
    def format(self) -> BlockFormat | None:
        # Where a row's last group is shorter, all are cut into equal parts that repeat the scale.
        group = math.gcd(self.group, self.shape[1])
        if not self.runs_as_stored or group % _GROUP_MULTIPLE:
            return None
        return BlockFormat(
            bits=self.bits,
            group=group,
            superblock=group,
            zero=self.zero,
            table=self.table,
            scale_type=self.scale_type,
            has_min=self.has_zero_points,
            min_multiplier_bits=self.bits if self.has_zero_points else 0,
        )

    def read_blocks(self, rows: range) -> BlockMatrix:
        import numpy as np

        assert self.format
        groups = self._input_groups()
        if not np.array_equal(groups, np.arange(self.shape[1]) // self.group):
            raise self.layer.error(
                "its g_idx reorders its inputs, though config.json says that none does",
                "Set desc_act to true and static_groups to false in quantization_config",
            )
        groups = groups[:: self.format.group]
        scales = self._finite_scales(rows).take(groups, axis=1)
        matrix = BlockMatrix(self.format, self.codes(rows), scales)
        if not self.has_zero_points:
            return matrix
        zero_points = self.zero_points(rows).take(groups, axis=1)
        return matrix._replace(min_scales=scales, min_multipliers=zero_points)

    def read_floats(self, rows: range) -> Array:
        import numpy as np

        with np.errstate(over="ignore", invalid="ignore"):  # Packing refuses what is not finite.
            if self.format:
                return self.read_blocks(rows).dequantize()
            groups = self._input_groups()
            weights: Array = self.values()[self.codes(rows)]
            if self.has_zero_points:
                weights -= self.zero_points(rows).take(groups, axis=1)
            weights *= self._finite_scales(rows).astype("float32").take(groups, axis=1)
        return weights

    def _input_groups(self) -> Array:
        """The group of each input."""
        import numpy as np

        inputs = self.shape[1]
        for part in ("g_idx", "weight_g_idx"):
            if self.layer.get(part):
                groups = self.layer.load(self.layer.require(part, ("I32", "I64"), inputs))
                if groups.max() <= 0:  # Writers leave one that they do not use at 0 or -1.
                    break
                if groups.min() < 0 or groups.max() >= ceil_div(inputs, self.group):
                    raise self.layer.error(f"its {part} names a group that has no scale")
                return groups
        return np.arange(inputs) // self.group

    def _finite_scales(self, rows: range) -> Array:
        import numpy as np

        scales = self.scales(rows)
        finite = scales != 255 if self.scale_type == "e8m0" else np.isfinite(scales.astype("f4"))
        if not finite.all():
            raise self.layer.error("its scales hold NaN or infinity", "Quantize it again")
        return scales


def ceil_div(size: int, each: int) -> int:
    return -(-size // each)


def find_block(
    shape: tuple[int, int], scales: tuple[int, ...], declared: Iterable[tuple[int, int]]
) -> tuple[int, int] | None:
    """The outputs and inputs that share a scale, if a matrix has this shape of `scales`."""
    fitting = [
        block
        for block in (shape, (1, shape[1]), *declared)
        if tuple(map(ceil_div, shape, block)) == scales
    ]
    # If the sizes of several groups fit, one that leaves no shorter last group is the likeliest.
    return min(fitting, key=lambda block: shape[1] % block[1] > 0, default=None)


def unpack(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row, which is a stream of bits with the lowest first."""
    import numpy as np

    data = np.ascontiguousarray(packed).view(np.uint8)
    # The shortest run of bytes that holds whole codes.
    run_bytes, run_codes = math.lcm(bits, 8) // 8, math.lcm(bits, 8) // bits
    if extra := -data.shape[1] % run_bytes:
        data = np.pad(data, ((0, 0), (0, extra)))
    codes = np.empty((len(data), data.shape[1] // run_bytes * run_codes), np.uint8)
    for index in range(run_codes):
        byte, shift = divmod(index * bits, 8)
        code = data[:, byte::run_bytes] >> shift
        if shift + bits > 8:
            code |= data[:, byte + 1 :: run_bytes] << (8 - shift)
        codes[:, index::run_codes] = code & (2**bits - 1)
    return np.ascontiguousarray(codes[:, :count])
