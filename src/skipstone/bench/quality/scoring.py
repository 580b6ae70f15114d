"""Scoring one model's predictions of a text against the reference's."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone.backends.protocol import Floats
from skipstone.bench.harness.results import BenchError, replacing
from skipstone.bench.harness.servers import last_lines, run_program
from skipstone.bench.quality import divergence
from skipstone.bench.quality.divergence import Doubles, log_softmax, scored_positions

_BLOCK_ROWS = 32  # Of logits that are held in double precision at once.

# The logits of the last so many positions of these tokens.
Predict: TypeAlias = Callable[[list[int], int], Floats]


@dataclass(frozen=True)
class Text:
    """A text's tokens, and its reference logits in a file, since they can be gigabytes."""

    name: str
    windows: NDArray[np.int32]
    file: Path

    @property
    def targets(self) -> NDArray[np.int32]:
        """The token that follows each scored position: [windows, positions]."""
        return self.windows[:, scored_positions(self.windows.shape[1]).start + 1 :]

    def predict(self, predict: Predict) -> Iterator[Floats]:
        """A model's logits at the scored positions, a block at a time."""
        for window in self.windows:
            logits = predict(window[:-1].tolist(), self.targets.shape[1])
            for start in range(0, len(logits), _BLOCK_ROWS):
                yield logits[start : start + _BLOCK_ROWS]

    def record_reference(self, predict: Predict) -> None:
        with replacing(self.file) as partial, partial.open("wb") as stream:
            for block in self.predict(predict):
                np.save(stream, block)

    def reference(self) -> Iterator[Doubles]:
        """The recorded log-probabilities, in the same blocks."""
        rows = 0
        with self.file.open("rb") as stream, suppress(ValueError, EOFError):
            while stream.peek(1):
                block = np.load(stream)
                rows += len(block)
                yield log_softmax(block)
        if rows != self.targets.size:
            raise BenchError(f"The reference in {self.file} is damaged. Delete it, and run again.")

    @cached_property
    def for_peers(self) -> tuple[Path, float]:
        """The reference in llama-perplexity's format, and its perplexity as stored there."""
        file = self.file.with_suffix(".kld")
        vocab_size = next(self.reference()).shape[1]
        if not file.exists():
            with replacing(file) as partial:
                divergence.write_reference(partial, self.windows, vocab_size, self.reference())
        return file, divergence.stored_perplexity(file, vocab_size, self.targets.ravel())


def score(text: Text, predict: Predict) -> dict[str, Any]:
    exact, clipped, same_top = [], [], []
    for reference, logits in zip(text.reference(), text.predict(predict), strict=True):
        candidate = log_softmax(logits)
        exact.append(divergence.kl_divergence(reference, candidate))
        clipped.append(divergence.clipped_kl_divergence(reference, candidate))
        same_top.append(reference.argmax(axis=-1) == candidate.argmax(axis=-1))
    values = np.concatenate(clipped)
    if not np.isfinite(values).all():
        raise BenchError(f"The logits on {text.name} are not all finite. Check the checkpoint.")
    return {
        "text": text.name,
        "positions": len(values),
        "kl": float(np.concatenate(exact).mean()),
        "clipped_kl": float(values.mean()),
        "clipped_kl_standard_error": float(values.std() / math.sqrt(max(1, len(values) - 1))),
        "top1_agreement": float(np.concatenate(same_top).mean()),
    }


def score_peer(text: Text, words: Sequence[str]) -> dict[str, Any]:
    """Have a program with llama-perplexity's options and output score itself on the reference."""
    file, expected = text.for_peers
    options = ["--kl-divergence", "--kl-divergence-base", str(file)]
    options += ["--ctx-size", str(text.windows.shape[1])]
    with run_program("the peer", [*words, *options]) as (process, log):
        status = process.wait()
        log.seek(0)
        output, tail = log.read().decode(errors="replace"), last_lines(log)

    if mismatch := re.search(r"inconsistent vocabulary.*", output):
        raise BenchError(f"The peer reports an {mismatch[0]}. Give it the same model.")
    number = r"(-?\d+\.\d+)"
    kl = re.search(rf"Mean\s+KLD:\s*{number}\D+?{number}", output)
    same_top = re.search(rf"Same top p:\s*{number}", output)
    perplexity = re.search(rf"Mean PPL\(base\)\s*:\s*{number}", output)
    if status != 0 or not (kl and same_top and perplexity):
        raise BenchError(
            f"The peer gave no KL divergence (status {status}). It must be llama-perplexity, or "
            f"take the same options. Its last output: {tail}"
        )
    # It also prints the reference's own perplexity, which shows what it read and where it scored.
    if not math.isclose(float(perplexity[1]), expected, rel_tol=1e-4):
        raise BenchError(
            f"The peer read a reference perplexity of {perplexity[1]}, not {expected:.6f}, so it "
            "scored other positions. Remove any option that changes them."
        )
    return {
        "text": text.name,
        "positions": text.targets.size,
        "kl": None,
        "clipped_kl": float(kl[1]),
        "clipped_kl_standard_error": float(kl[2]),
        "top1_agreement": float(same_top[1]) / 100,
    }
