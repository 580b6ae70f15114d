"""Scoring a model's logits on a text against the reference's."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone.backends.protocol import Backend, Floats
from skipstone.bench.harness.model import BenchSpec, find_model
from skipstone.bench.harness.results import BenchError, replace_file
from skipstone.bench.harness.rounds import track
from skipstone.bench.harness.servers import program_error, run_program
from skipstone.bench.quality import divergence
from skipstone.bench.quality.divergence import Doubles, log_softmax
from skipstone.cache.store import Span
from skipstone.datafiles.text import read_text
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress

# More than a token of any real text takes, so that a large corpus is never read whole.
_MAX_BYTES_PER_TOKEN = 256
_DISK_ADVICE = "Give --reference-dir a folder with room, or give fewer --tokens."
_BLOCK_ROWS = 32  # Rows of logits that are held in double precision at once.

# Takes (tokens, rows), and returns the logits of the last `rows` positions.
Predict: TypeAlias = Callable[[list[int], int], Floats]
Scores: TypeAlias = list[dict[str, Any]]  # One model's, with a row for each text.


def read_windows(file: Path, tokenizer: Tokenizer, tokens: int, context: int) -> NDArray[np.int32]:
    """The text's first `tokens` tokens, in whole windows: [windows, context]."""
    text = read_text(file, tokens * _MAX_BYTES_PER_TOKEN).strip()
    ids = tokenizer.encode(text, add_special_tokens=False)
    # A model that is trained with a BOS token needs one at the start of every window.
    bos = tokenizer.prefix_ids
    step = context - len(bos)
    count = min(tokens // context, len(ids) // step)
    if count == 0:
        raise BenchError(
            f"{file} has {len(ids)} tokens, fewer than one window of {context}. Give a longer "
            "text, or a smaller --context."
        )
    return np.array([bos + ids[i * step : (i + 1) * step] for i in range(count)], np.int32)


@dataclass(frozen=True)
class EvalText:
    """A text's tokens, and its reference logits in a file, since they can be gigabytes."""

    name: str
    windows: NDArray[np.int32]
    file: Path

    @property
    def targets(self) -> NDArray[np.int32]:
        """The token after each scored position. Only a window's second half has enough context."""
        return self.windows[:, self.windows.shape[1] // 2 + 1 :]

    def logit_blocks(self, predict: Predict) -> Iterator[Floats]:
        """A model's logits at the scored positions, a block at a time."""
        for window in self.windows:
            logits = predict(window[:-1].tolist(), self.targets.shape[1])
            for start in range(0, len(logits), _BLOCK_ROWS):
                yield logits[start : start + _BLOCK_ROWS]

    def record_reference(self, predict: Predict) -> None:
        with replace_file(self.file, _DISK_ADVICE) as path, path.open("wb") as stream:
            for block in self.logit_blocks(predict):
                np.save(stream, block)

    def reference(self) -> Iterator[Doubles]:
        """The recorded log-probabilities, in the blocks of `logit_blocks`."""
        rows = 0
        with self.file.open("rb") as stream, suppress(ValueError, EOFError):
            while stream.peek(1):
                block = np.load(stream)
                rows += len(block)
                yield log_softmax(block)
        if rows != self.targets.size:
            raise BenchError(f"The reference in {self.file} is damaged. Delete it, and run again.")

    @cached_property
    def kld_reference(self) -> tuple[Path, float]:
        """The reference in llama-perplexity's format, and its perplexity as stored there."""
        file = self.file.with_suffix(".kld")
        vocab_size = next(self.reference()).shape[1]
        if not file.exists():
            with replace_file(file, _DISK_ADVICE) as path:
                divergence.write_reference(path, self.windows, vocab_size, self.reference())
        return file, divergence.stored_perplexity(file, vocab_size, self.targets.ravel())


def score_logits(text: EvalText, predict: Predict) -> dict[str, Any]:
    exact, clipped, same_top = [], [], []
    for reference, logits in zip(text.reference(), text.logit_blocks(predict), strict=True):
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


def score_program(text: EvalText, argv: Sequence[str]) -> dict[str, Any]:
    """Have a program with llama-perplexity's options and output score itself on the reference."""
    file, expected = text.kld_reference
    options = ["--kl-divergence", "--kl-divergence-base", str(file)]
    options += ["--ctx-size", str(text.windows.shape[1])]
    status, output = run_program("the peer", [*argv, *options], check=False)
    if mismatch := re.search(r"inconsistent vocabulary.*", output):
        raise BenchError(f"The peer reports an {mismatch[0]}. Give it the same model.")
    number = r"(-?\d+\.\d+)"
    kl = re.search(rf"Mean\s+KLD:\s*{number}\D+?{number}", output)
    same_top = re.search(rf"Same top p:\s*{number}", output)
    perplexity = re.search(rf"Mean PPL\(base\)\s*:\s*{number}", output)
    if status != 0 or not (kl and same_top and perplexity):
        advice = "It must be llama-perplexity, or take the same options"
        raise program_error(
            "The peer", f"gave no KL divergence (status {status}). {advice}", output
        )
    # The reference's own perplexity shows which file the peer read, and which positions it scored.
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


def score_texts(
    name: str,
    score: Callable[[EvalText], dict[str, Any]],
    texts: Sequence[EvalText],
    progress: Progress,
    weight_bytes: int | None,
    step_bytes: int | None = None,
) -> Scores:
    facts = {"engine": name, "weight_bytes": weight_bytes, "step_bytes": step_bytes}
    return [facts | score(text) for text in track(texts, f"Scoring {name}", progress)]


def score_format(
    name: str, spec: BenchSpec, texts: Sequence[EvalText], progress: Progress
) -> Scores:
    with closing(spec.load_backend(find_model(spec.model, progress), progress)) as backend:
        if backend.info.vocab_size != next(texts[0].reference()).shape[1]:
            raise BenchError(f"{name} has another vocabulary. Quantize it from the same model.")
        score = partial(score_logits, predict=partial(backend_logits, backend))
        sizes = backend.info.weight_bytes, backend.cost.weight_bytes_per_step
        return score_texts(name, score, texts, progress, *sizes)


def score_peer(
    name: str, argv: Sequence[str], texts: Sequence[EvalText], progress: Progress
) -> Scores:
    file = gguf_file(argv)
    size = file.stat().st_size if file and file.is_file() else None
    return score_texts(name, partial(score_program, argv=argv), texts, progress, size)


def gguf_file(argv: Sequence[str]) -> Path | None:
    return next((Path(word) for word in argv if word.endswith(".gguf")), None)


def backend_logits(backend: Backend, tokens: list[int], rows: int) -> Floats:
    state, _ = backend.state.create()
    try:
        if not backend.state.reserve(state, len(tokens)):
            raise BenchError("The KV cache cannot hold a window. Give a smaller --context.")
        return backend.head(backend.forward([Span(state, 0, tokens, rows)]).hidden)
    finally:
        backend.state.free(state)
