"""Shapes the input of a product so that rounding it, and the weights, loses the least.

Only operations that IEEE 754 defines exactly are used here, one element at a time, so that every
machine packs the same bytes.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]

# A channel that was quiet in calibration may not always be, so none counts as quieter than this
# share of the median power.
_QUIETEST = 0.05


def balance(input_power: Doubles, weight_power: Doubles) -> Doubles:
    """A gain for each input channel; its column of weights is divided by the same.

    After the rotation, either side's rounding error is in proportion to the product of the two
    sides' total powers. That is least when each channel has the same share of both.
    """
    return np.sqrt(np.sqrt(_floored(weight_power) / _floored(input_power)))


def balance_compensated(input_power: Doubles, weight_power: Doubles) -> Doubles:
    """The same for weights whose errors are compensated, and dwarf those of the tokens.

    Compensation already spares the loud inputs, so the gain mostly evens out the weights. The
    exponents, 3/8 and 1/16, were found by measuring errors on text unlike calibration's.
    """
    weights = np.sqrt(np.sqrt(_floored(weight_power)))
    inputs = np.sqrt(np.sqrt(np.sqrt(np.sqrt(_floored(input_power)))))
    return np.asarray(weights * np.sqrt(weights) / inputs)


def signs(width: int) -> Doubles:
    """Fixed, patternless signs, so that the rotation cannot gather a smooth row into a spike."""
    hashed = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(hashed >> np.uint64(63), -1.0, 1.0)


def _floored(power: Doubles) -> Doubles:
    typical = np.sort(power)[len(power) // 2]
    if typical <= 0:
        typical = power.max() if power.max() > 0 else 1.0
    return np.maximum(power / typical, _QUIETEST)  # type: ignore[no-any-return]
