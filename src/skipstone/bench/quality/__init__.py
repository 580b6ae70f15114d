"""How far each weight format, and a peer's, strays from the float32 model on real text."""

import hashlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from skipstone import machine
from skipstone.backends.protocol import Backend, Floats
from skipstone.bench.harness.model import check_loadable, find_model, open_backend
from skipstone.bench.harness.results import BenchError, Report, Subject, new_report
from skipstone.bench.harness.servers import split_command
from skipstone.bench.quality.scoring import Predict, Text, score, score_peer
from skipstone.bench.texts import read_windows
from skipstone.cache.store import Span
from skipstone.checkpoint.reader import Checkpoint
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress

METHOD = (
    "Each text is cut into windows that are read apart, and the second half of each is scored. KL "
    "is the mean of KL(reference || model) in nats over the whole vocabulary; top-1 is the share "
    "of positions at which both have the same likeliest token.",
    "A peer scores itself on the same tokens and positions, against the same reference stored in "
    "16 bits, and leaves out tokens below e^-16. Clipped KL is worked out in that way for all.",
)
_PEER_MIN_POSITIONS = 100  # Below this, llama-perplexity prints no summary.
# Raise it whenever a kept reference would hold other bytes.
REFERENCE_VERSION = 1


@dataclass(frozen=True)
class Exam:
    """What is scored, and against what."""

    files: Sequence[Path]
    tokens: int = 1024
    context: int = 512
    reference: str = "native"  # Or "transformers".
    folder: Path | None = None  # Keeps the reference's logits for later runs.


def bench_quality(
    model: Subject,
    exam: Exam,
    subjects: Mapping[str, Subject],
    peer_commands: Sequence[str],
    progress: Progress,
) -> Report:
    """One model at a time is in memory, and each is loaded once."""
    peers = [split_command(command) for command in peer_commands]
    if exam.reference == "native" and replace(model, quantization="none") in subjects.values():
        raise BenchError(
            "`none` is itself the reference. To measure it, add --reference transformers."
        )
    for subject in subjects.values():  # A mistyped folder must not cost a reference.
        find_model(subject.model, progress)
    results = []
    with open_texts(model, exam, bool(peers), progress) as texts:
        for name, subject in subjects.items():
            results += score_format(f"Skipstone {name}", subject, texts, progress)
        for words in peers:
            results += score_program(_peer_name(words), words, texts, progress)
    return new_report(
        "quality",
        METHOD,
        model=model.model,
        reference=exam.reference,
        context=exam.context,
        peers=list(peer_commands),
        results=results,
    )


@contextmanager
def open_texts(
    model: Subject, exam: Exam, for_peers: bool, progress: Progress
) -> Iterator[list[Text]]:
    """The texts, each with its reference, which is computed only if the folder lacks it."""
    checkpoint = find_model(model.model, progress)
    check_loadable(checkpoint)
    longest = min(exam.tokens, checkpoint.config.get("max_position_embeddings", exam.tokens))
    if not 4 <= exam.context <= longest:
        raise BenchError(
            f"--context must be from 4 to {longest}, so as to fit in --tokens and in the model."
        )
    tokenizer = Tokenizer.load(checkpoint.folder)
    with _reference_folder(exam.folder) as folder:
        texts = []
        for file in exam.files:
            windows = read_windows(file, tokenizer, exam.tokens, exam.context)
            key = repr((checkpoint.fingerprint, exam.reference, windows.tolist())).encode()
            name = f"reference-v{REFERENCE_VERSION}-{hashlib.sha256(key).hexdigest()[:24]}.logits"
            texts.append(text := Text(str(file), windows, folder / name))
            if for_peers and text.targets.size < _PEER_MIN_POSITIONS:
                raise BenchError(
                    f"{text.name} gives {text.targets.size} scored positions, and a peer needs "
                    f"{_PEER_MIN_POSITIONS}. Give a longer text, or more --tokens."
                )
        if missing := [text for text in texts if not text.file.exists()]:
            with _open_reference(checkpoint, model, exam.reference, progress) as predict:
                for text in each(missing, "Running the reference", progress):
                    text.record_reference(predict)
        yield texts


def score_format(
    name: str, subject: Subject, texts: Sequence[Text], progress: Progress
) -> list[dict[str, Any]]:
    checkpoint = find_model(subject.model, progress)
    with closing(open_backend(checkpoint, subject, progress)) as backend:
        if backend.info.vocab_size != next(texts[0].reference()).shape[1]:
            raise BenchError(f"{name} has another vocabulary. Quantize it from the same model.")
        facts = {
            "engine": name,
            "weight_bytes": backend.info.weight_bytes,
            "step_bytes": backend.cost.weight_bytes_per_step,
        }
        return [
            facts | score(text, partial(_predict, backend))
            for text in each(texts, f"Scoring {name}", progress)
        ]


def score_program(
    name: str, words: Sequence[str], texts: Sequence[Text], progress: Progress
) -> list[dict[str, Any]]:
    file = _model_file(words)
    size = file.stat().st_size if file and file.is_file() else None
    facts = {"engine": name, "weight_bytes": size, "step_bytes": None}
    return [facts | score_peer(text, words) for text in each(texts, f"Scoring {name}", progress)]


def each(texts: Sequence[Text], stage: str, progress: Progress) -> Iterator[Text]:
    for done, text in enumerate(texts):
        progress(stage, done, len(texts))
        yield text
    progress(stage, len(texts), len(texts))


def _model_file(words: Sequence[str]) -> Path | None:
    return next((Path(word) for word in words if word.endswith(".gguf")), None)


def _peer_name(words: Sequence[str]) -> str:
    return (_model_file(words) or Path(words[0])).name


def _open_reference(
    checkpoint: Checkpoint, model: Subject, reference: str, progress: Progress
) -> AbstractContextManager[Predict]:
    if reference == "native":
        return _open_native(checkpoint, replace(model, quantization="none"), progress)
    if not (find_spec("torch") and find_spec("transformers")):
        raise BenchError(
            "This reference needs torch and transformers. In Skipstone's folder: "
            "pip install '.[torch]'"
        )
    from skipstone.bench.reference import open_transformers

    return open_transformers(checkpoint.folder, model.threads or machine.default_threads())


@contextmanager
def _open_native(checkpoint: Checkpoint, subject: Subject, progress: Progress) -> Iterator[Predict]:
    with closing(open_backend(checkpoint, subject, progress)) as backend:
        yield partial(_predict, backend)


def _predict(backend: Backend, tokens: list[int], rows: int) -> Floats:
    state, _ = backend.state.create()
    try:
        if not backend.state.reserve(state, len(tokens)):
            raise BenchError("The KV cache cannot hold a window. Give a smaller --context.")
        return backend.head(backend.forward([Span(state, 0, tokens, rows)]).hidden)
    finally:
        backend.state.free(state)


@contextmanager
def _reference_folder(kept: Path | None) -> Iterator[Path]:
    try:
        with ExitStack() as stack:
            if kept:
                kept.mkdir(parents=True, exist_ok=True)
            yield kept or Path(stack.enter_context(tempfile.TemporaryDirectory("", "skipstone-")))
    except OSError as error:
        if error.errno is None:  # A library's own complaint, not the disk's.
            raise
        raise BenchError(
            f"Cannot keep the reference's logits in {kept or tempfile.gettempdir()}: "
            f"{error.strerror}. Give --reference-dir a folder with room, or give fewer --tokens."
        ) from error
