"""Per-channel gains, as in SmoothQuant, with which quantizing inputs and weights loses least.

Only operations that IEEE 754 defines exactly are used here, one element at a time, so that every
machine packs the same bytes.
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Doubles: TypeAlias = NDArray[np.float64]

# A channel that was small in calibration may not always be, so no channel's sum of squares counts
# as less than this share of the median.
_MIN_SHARE_OF_MEDIAN = 0.05


def smoothing_gain(input_sumsq: Doubles, weight_sumsq: Doubles) -> Doubles:
    """A gain for each input channel; its column of weights is divided by the same.

    After the rotation, either side's rounding error is in proportion to the product of the two
    sides' sums of squares. That is least when each channel has the same share of both.
    """
    return np.sqrt(np.sqrt(_relative_to_median(weight_sumsq) / _relative_to_median(input_sumsq)))


def gptq_smoothing_gain(input_sumsq: Doubles, weight_sumsq: Doubles) -> Doubles:
    """The same for GPTQ, where the weights' errors dwarf those of the activations.

    GPTQ already protects the large inputs, so the gain mostly evens out the weights. The
    exponents, 3/8 and 1/16, were found by measuring errors on text unlike calibration's.
    """
    weights = np.sqrt(np.sqrt(_relative_to_median(weight_sumsq)))
    inputs = np.sqrt(np.sqrt(np.sqrt(np.sqrt(_relative_to_median(input_sumsq)))))
    return np.asarray(weights * np.sqrt(weights) / inputs)


def random_signs(width: int) -> Doubles:
    """Fixed pseudorandom signs, so that the rotation cannot turn a smooth row into an outlier."""
    hashed = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashed = (hashed ^ (hashed >> np.uint64(31))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.where(hashed >> np.uint64(63), -1.0, 1.0)


def _relative_to_median(sumsq: Doubles) -> Doubles:
    median = np.sort(sumsq)[len(sumsq) // 2]
    if median <= 0:
        median = sumsq.max() if sumsq.max() > 0 else 1.0
    return np.maximum(sumsq / median, _MIN_SHARE_OF_MEDIAN)  # type: ignore[no-any-return]
