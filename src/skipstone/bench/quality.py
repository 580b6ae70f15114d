"""How far each weight format, and a peer's, strays from the float32 model on real text."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from skipstone import machine
from skipstone.backends.protocol import Floats, Span
from skipstone.bench import divergence
from skipstone.bench.divergence import Doubles, log_softmax, scored_positions
from skipstone.bench.model import check_loadable, find_model, open_backend
from skipstone.bench.report import BenchError, Report, Subject, new_report
from skipstone.bench.servers import last_lines, run_program, split_command
from skipstone.bench.texts import read_windows
from skipstone.models.checkpoint import Checkpoint
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress, Quantization

_METHOD = (
    "Each text is cut into windows that are read apart, and the second half of each is scored. KL "
    "is the mean of KL(reference || model) in nats over the whole vocabulary; top-1 is the share "
    "of positions at which both have the same likeliest token.",
    "A peer scores itself on the same tokens and positions, against the same reference stored in "
    "16 bits, and leaves out tokens below e^-16. Clipped KL is worked out in that way for all.",
)
_BLOCK_ROWS = 32  # Of logits that are held in double precision at once.
_PEER_MIN_POSITIONS = 100  # Below this, llama-perplexity prints no summary.

# The logits of the last so many positions of these tokens.
Predict: TypeAlias = Callable[[list[int], int], Floats]


@dataclass(frozen=True)
class Text:
    """A text's tokens, and its reference logits in a scratch file, since they can be gigabytes."""

    name: str
    windows: NDArray[np.int32]
    scratch: Path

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
        with self.scratch.open("wb") as stream:
            for block in self.predict(predict):
                np.save(stream, block)

    def reference(self) -> Iterator[Doubles]:
        """The recorded log-probabilities, in the same blocks."""
        with self.scratch.open("rb") as stream:
            while stream.peek(1):
                yield log_softmax(np.load(stream))


def bench_quality(
    subject: Subject,
    files: Sequence[Path],
    *,
    formats: Sequence[Quantization],
    tokens: int,
    context: int,
    peer_commands: Sequence[str] = (),
    progress: Progress,
) -> Report:
    peers = [split_command(command) for command in peer_commands]
    checkpoint = find_model(subject.model, progress)
    check_loadable(checkpoint)
    longest = min(tokens, checkpoint.config.get("max_position_embeddings", tokens))
    if not 4 <= context <= longest:
        raise BenchError(
            f"--context must be from 4 to {longest}, so as to fit in --tokens and in the model."
        )
    tokenizer = Tokenizer.load(checkpoint.folder)
    with _scratch_folder() as folder:
        texts = [
            Text(str(file), read_windows(file, tokenizer, tokens, context), folder / f"{index}.npy")
            for index, file in enumerate(files)
        ]
        for text in texts:
            if peers and text.targets.size < _PEER_MIN_POSITIONS:
                raise BenchError(
                    f"{text.name} gives {text.targets.size} scored positions, and a peer needs "
                    f"{_PEER_MIN_POSITIONS}. Give a longer text, or more --tokens."
                )

        def each_text(stage: str) -> Iterator[Text]:
            for done, text in enumerate(texts):
                progress(stage, done, len(texts))
                yield text
            progress(stage, len(texts), len(texts))

        # One model at a time is in memory, and each is loaded once.
        reference_name, reference = _open_reference(checkpoint, subject, formats, progress)
        with reference as predict:
            for text in each_text("Running the reference"):
                text.record_reference(predict)
        results = []
        for name in formats:
            with _open_format(checkpoint, replace(subject, quantization=name), progress) as predict:
                for text in each_text(f"Scoring {name}"):
                    results.append({"engine": f"Skipstone {name}", **score(text, predict)})
        for words in peers:
            for text in each_text(f"Scoring {_peer_name(words)}"):
                results.append({"engine": _peer_name(words), **score_peer(text, words)})

    return new_report(
        "quality",
        _METHOD,
        model=subject.model,
        reference=reference_name,
        context=context,
        peers=list(peer_commands),
        results=results,
    )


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
    file = text.scratch.with_name("reference.kld")
    vocab_size = next(text.reference()).shape[1]
    divergence.write_reference(file, text.windows, vocab_size, text.reference())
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
    if not math.isclose(float(perplexity[1]), expected := _stored_perplexity(text), rel_tol=1e-4):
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


def _stored_perplexity(text: Text) -> float:
    rows = (row for block in text.reference() for row in divergence.stored_logprobs(block))
    logprobs = [row[target] for row, target in zip(rows, text.targets.flat, strict=True)]
    return math.exp(-np.mean(logprobs))


def _peer_name(words: Sequence[str]) -> str:
    return Path(next((word for word in words if word.endswith(".gguf")), words[0])).name


def _open_reference(
    checkpoint: Checkpoint, subject: Subject, formats: Sequence[Quantization], progress: Progress
) -> tuple[str, AbstractContextManager[Predict]]:
    if find_spec("torch") and find_spec("transformers"):
        from skipstone.bench import reference

        threads = subject.threads or machine.default_threads()
        return reference.NAME, reference.open_transformers(checkpoint.folder, threads)
    if "none" in formats:
        raise BenchError(
            "Without torch, `none` is itself the reference. To measure it, run in "
            "Skipstone's folder: pip install '.[torch]'"
        )
    unquantized = replace(subject, quantization="none")
    return "Skipstone, --quantization none", _open_format(checkpoint, unquantized, progress)


@contextmanager
def _open_format(checkpoint: Checkpoint, subject: Subject, progress: Progress) -> Iterator[Predict]:
    backend = open_backend(checkpoint, subject, progress)

    def predict(tokens: list[int], rows: int) -> Floats:
        state, _ = backend.state.create()
        try:
            if not backend.state.reserve(state, len(tokens)):
                raise BenchError("The KV cache cannot hold a window. Give a smaller --context.")
            return backend.head(backend.forward([Span(state, 0, tokens, rows)]).hidden)
        finally:
            backend.state.free(state)

    try:
        yield predict
    finally:
        backend.close()


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="skipstone-") as folder:
            yield Path(folder)
    except OSError as error:
        if error.errno is None:  # A library's own complaint, not the disk's.
            raise
        raise BenchError(
            f"Cannot keep the reference's logits in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room, or give fewer --tokens."
        ) from error
