"""The core's Hessian and GPTQ rounding, against NumPy in double precision."""

import numpy as np
import pytest

from skipstone import _core
from skipstone.quantize.layout import pad_to_tile
from skipstone.quantize.smooth import random_signs
from tests.quantize.reference import Q4_LEVELS, codes_of, rotation, weights_of

F32 = _core.DType.f32
SHRINKAGE, DAMPING = 0.02, 0.01


def inputs(tokens, width):
    """With a mean, loud and silent channels, and strong correlations, as activations have."""
    rng = np.random.default_rng(width)
    mixing = rng.normal(size=(width, width)) / np.arange(1, width + 1)[:, None]
    x = (rng.normal(size=(tokens, width)) @ mixing + 0.5) * rng.lognormal(size=width)
    x[:, 3] = 0
    return x.astype(np.float32)


def gram_of(x, runtime):
    gram = np.zeros((pad_to_tile(x.shape[1]),) * 2, np.float32)
    _core.add_hessian(runtime, x.view(np.uint8), F32, gram)
    return gram


def round_rows(w, kind, x=None, gain=None, runtime=None):
    runtime, width = runtime or _core.Runtime("", 1), w.shape[1]
    gain = (random_signs(width) if gain is None else gain).astype(np.float32)
    feedback = None
    if x is not None:
        feedback = _core.Gptq(runtime, gram_of(x, runtime), gain, SHRINKAGE, DAMPING)
    rows = np.empty((len(w), pad_to_tile(width) * int(kind[1]) // 8), np.uint8)
    scales, factors = (
        np.empty(len(w), np.float32),
        np.pad(1 / gain, (0, pad_to_tile(width) - width)),
    )
    stored = _core.DType[kind]
    _core.quantize_rows(runtime, w.view(np.uint8), F32, factors, feedback, stored, rows, scales)
    return rows, scales, gain


def weights(rows, width):
    return np.random.default_rng(rows).normal(size=(rows, width)).astype(np.float32)


@pytest.mark.parametrize(("tokens", "width"), [(1, 5), (70, 64), (1100, 200)])
def test_the_gram_matrix_is_that_of_rows_of_unit_length(tokens, width):
    x = inputs(tokens, width)
    unit = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True))
    expected = unit.T @ unit
    useless = np.array([[0] * width, [np.inf] * width, [np.nan] * width], np.float32)
    gram = gram_of(np.concatenate([x, useless]), _core.Runtime("", 1))[:width, :width]
    sizes = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    assert (np.tril(np.abs(gram - expected)) <= 0.02 * sizes + 1e-12).all()


@pytest.mark.parametrize("kind", ["q4", "q6"])
@pytest.mark.parametrize("width", [40, 300])
def test_each_code_is_the_nearest_to_its_compensated_target(kind, width):
    w, x = weights(70, width), inputs(500, width)
    gain = random_signs(width) * np.random.default_rng(0).uniform(0.5, 2, width)
    rows, scales, gain = round_rows(w, kind, x, gain)

    lower = np.tril(gram_of(x, _core.Runtime("", 1))[:width, :width]).astype(float)
    h = (lower + np.tril(lower, -1).T) * np.outer(gain, gain)
    turn = rotation(pad_to_tile(width))[:width]
    floor = DAMPING * np.diag(h).mean() * np.eye(pad_to_tile(width))
    factor = np.linalg.cholesky(turn.T @ (h + SHRINKAGE * np.diag(np.diag(h))) @ turn + floor)
    exact, codes = (w / gain) @ turn / scales[:, None], codes_of(rows, kind)
    targets = exact + (exact - codes) @ np.tril(factor / np.diag(factor), -1)
    levels = Q4_LEVELS if kind == "q4" else np.arange(-32, 32)
    assert (np.abs(targets - codes) < np.abs(targets[..., None] - levels).min(-1) + 0.02).all()


def test_compensation_cuts_the_error_on_other_tokens_of_the_same_kind():
    w, (seen, unseen) = weights(64, 192), np.split(inputs(2000, 192), 2)

    def error(x):
        rows, scales, gain = round_rows(w, "q4", x)
        return (((weights_of(rows, "q4", scales, gain) - w) @ unseen.T) ** 2).sum()

    assert error(seen) < error(None) / 3


@pytest.mark.parametrize(("kind", "bound"), [("q4", 0.0100), ("q6", 0.0012), ("q8", 0.0001)])
def test_gaussian_weights_lose_no_more_than_their_bits_must(kind, bound):
    """The best scalar quantizers lose 0.0095 of the power at 4 bits, and 0.0010 at 6 even ones."""
    w = weights(100, 900)
    rows, scales, gain = round_rows(w, kind)
    restored = _core.dequantize_rows(rows, _core.DType[kind], scales, gain)
    assert np.allclose(restored, weights_of(rows, kind, scales, gain), atol=1e-5)
    assert ((restored - w) ** 2).mean() < bound


@pytest.mark.parametrize("kind", ["q4", "q6", "q8"])
def test_empty_rows_and_silent_inputs_do_no_harm(kind):
    w = weights(3, 100) * np.array([[0], [1e-12], [1e12]], np.float32)
    rows, scales, gain = round_rows(w, kind, np.zeros((10, 100), np.float32))
    assert np.array_equal(rows, round_rows(w, kind)[0])
    errors = np.linalg.norm(weights_of(rows, kind, scales, gain) - w, axis=1)
    assert (errors < 0.15 * np.linalg.norm(w.astype(float), axis=1) + 1e-15).all()


def test_every_instruction_set_and_thread_count_rounds_alike():
    w, x = weights(130, 200), inputs(1100, 200)
    runtimes = [
        _core.Runtime(isa, 1 + i % 3) for i, isa in enumerate([*_core.supported_isas(), ""])
    ]
    results = [round_rows(w, "q4", x, runtime=runtime) for runtime in runtimes]
    assert len({rows.tobytes() + scales.tobytes() for rows, scales, _ in results}) == 1
