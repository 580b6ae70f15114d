"""Makes a quantized model's folder, and measures how far the model in it strays."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import skipstone._core as _core
from skipstone.backends.cpu.backend import CpuBackend
from skipstone.backends.cpu.calibrate import calibrated, continue_texts, scratch_backend
from skipstone.backends.cpu.runtime import open_runtime
from skipstone.backends.protocol import Floats
from skipstone.cache.store import Span
from skipstone.checkpoint.hub import resolve_model
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.source import QuantType
from skipstone.errors import ModelError
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import describe
from skipstone.quantize.calibration_data import LONGEST, SEQUENCES, Samples, choose_samples
from skipstone.quantize.layout import Layout
from skipstone.quantize.save import annotate, new_folder, write_model
from skipstone.quantize.smooth import Doubles
from skipstone.types import Progress

_TRIAL_SEED, _TRIAL_SEQUENCES, _TRIAL_LENGTH = 1, 8, 96
_HEAD_ROWS = 64  # Of logits that are held at once.


@dataclass(frozen=True)
class Outcome:
    nbytes: int  # Of the whole folder.
    bits_per_weight: float
    kl: float
    top1_agreement: float
    positions: int


def quantize_model(
    model: str,
    output: Path,
    quantization: QuantType,
    texts: Sequence[Path],
    threads: int | None,
    progress: Progress,
) -> Outcome:
    """Everything that can be refused is checked before any weight is read."""
    runtime = open_runtime(threads)
    with new_folder(output) as folder:
        original = Checkpoint(resolve_model(model, progress, check=describe))
        if original.tensors.quantization:
            raise ModelError(f"{model} is quantized already. Name the model that it was made from.")
        plan = make_plan(describe(original.config, LONGEST))
        original.require_all(plan.tensors())
        samples = choose_samples(original, plan, texts)
        layout = Layout(original, plan, quantization, plain_rows=True)
        with calibrated(runtime, layout, samples, progress) as rounding:
            write_model(folder, layout, rounding, progress)

        # From the folder, so that what is measured is what was written.
        written = Layout(Checkpoint(folder), plan, quantization)
        kl, agreed = _compare(runtime, Layout(original, plan, "none"), written, samples, progress)
        if not np.isfinite(kl).all():
            raise ModelError(f"The logits of {model} are not all finite. Check the checkpoint.")
        quality = {
            "kl": float(f"{kl.mean():.4g}"),
            "top1_agreement": round(float(agreed.mean()), 4),
            "positions": len(kl),
        }
        annotate(folder, {"calibration": "text" if texts else "samples", "quality": quality})
        nbytes = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    weights = sum(tensor.size for tensor in set(plan.tensors()))
    return Outcome(nbytes, 8 * written.nbytes / weights, kl.mean(), agreed.mean(), len(kl))


def _compare(
    runtime: _core.Runtime, original: Layout, written: Layout, samples: Samples, progress: Progress
) -> tuple[Doubles, Doubles]:
    """At each position: KL(original || written), and whether their likeliest tokens agree."""
    with (
        closing(scratch_backend(runtime, written, progress, "Checking")) as rounded,
        closing(scratch_backend(runtime, original, progress, "Reading the reference")) as exact,
    ):
        texts = samples.held_out or _write_anew(rounded, samples, progress)
        kl, agreed = [], []
        for done, text in enumerate(texts):
            progress("Measuring", done, len(texts))
            expected, actual = _read(exact, text), _read(rounded, text)
            for at in range(0, len(expected), _HEAD_ROWS):
                p = _log_softmax(exact.head(expected[at : at + _HEAD_ROWS]))
                q = _log_softmax(rounded.head(actual[at : at + _HEAD_ROWS]))
                kl.append((np.exp(p) * (p - q)).sum(-1))
                agreed.append(p.argmax(-1) == q.argmax(-1))
        progress("Measuring", len(texts), len(texts))
    return np.concatenate(kl), np.concatenate(agreed)


def _write_anew(backend: CpuBackend, samples: Samples, progress: Progress) -> list[list[int]]:
    """With another seed, and from first tokens alone, so that no text is calibration's."""
    texts = [opening[:2] for opening in samples.openings[:: SEQUENCES // _TRIAL_SEQUENCES]]
    length = min(_TRIAL_LENGTH, samples.length)
    for _ in continue_texts(backend, texts, length, _TRIAL_SEED, progress, "Writing new text"):
        pass
    return [text[:length] for text in texts]


def _read(backend: CpuBackend, text: list[int]) -> Floats:
    """The first tokens are left out: they have no context, and may be calibration's too."""
    state, _ = backend.state.create()
    backend.state.reserve(state, len(text))
    hidden = backend.forward([Span(state, 0, text, max(1, len(text) - 2))]).hidden
    backend.state.free(state)
    return hidden


def _log_softmax(logits: Floats) -> Doubles:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))
