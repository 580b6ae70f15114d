"""KL divergence from the float32 model on real text, for Skipstone's formats and for peers."""

import hashlib
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from skipstone import machine
from skipstone.bench.harness.model import BenchSpec, find_model, specs_by_format, stored_format
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.rounds import group_by, track
from skipstone.bench.harness.servers import split_command
from skipstone.bench.harness.tables import Drawing, format_mb, new_table
from skipstone.bench.quality import scoring
from skipstone.bench.quality.scoring import EvalText, Predict
from skipstone.checkpoint.gguf.config import is_gguf
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.schemes.config import declared_quantization
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import build_graph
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
# Raise it whenever a stored reference would hold other bytes.
REFERENCE_VERSION = 1


def measure(args: Namespace, progress: Progress) -> Report:
    """One model at a time is in memory, and each is loaded once."""
    specs = specs_by_format(args, [] if args.quantized or args.peer_command else ["q8"], progress)
    peers = [split_command(command) for command in args.peer_command]
    if args.reference == "native" and _float32_spec(args) in specs.values():
        raise BenchError(
            "`none` is itself the reference. To measure it, add --reference transformers."
        )
    results = []
    with open_texts(args, progress, for_peers=bool(peers)) as texts:
        for name, spec in specs.items():
            results += scoring.score_format(f"Skipstone {name}", spec, texts, progress)
        for argv in peers:
            name = (scoring.gguf_file(argv) or Path(argv[0])).name
            results += scoring.score_peer(name, argv, texts, progress)
    settings = {"model": args.model, "reference": args.reference, "context": args.context}
    settings["reference_model"] = _float32_spec(args).model
    return new_report("quality", METHOD, **settings, peers=args.peer_command, results=results)


def draw(report: Report) -> Drawing:
    yield "Windows of {context:,} tokens. Reference: {reference}, in float32".format_map(report)
    yield from (f"Peer: {peer}" for peer in report["peers"])
    headers = ("Text", "Engine", "MB", "Read a step", "Positions", "KL", "Clipped KL", "Top-1")
    table = new_table(*headers, labels=2)
    for text, rows in group_by(report["results"], lambda row: row["text"]).items():
        for index, row in enumerate(rows):
            table.add_row(
                "" if index else text,
                row["engine"],
                *(format_mb(row[key]) for key in ("weight_bytes", "step_bytes")),
                f"{row['positions']:,}",
                "-" if row["kl"] is None else f"{row['kl']:.3g}",
                f"{row['clipped_kl']:.5f} ± {row['clipped_kl_standard_error']:.5f}",
                f"{row['top1_agreement']:.1%}",
            )
    yield table


@contextmanager
def open_texts(args: Namespace, progress: Progress, *, for_peers: bool) -> Iterator[list[EvalText]]:
    """The texts of --text, each with its reference, computed unless --reference-dir has it."""
    checkpoint = find_reference(args, progress)
    # Refuse what the engine would, before transformers spends minutes on it.
    checkpoint.require_all(make_plan(build_graph(checkpoint.config)).tensors())
    longest = min(args.tokens, checkpoint.config.get("max_position_embeddings", args.tokens))
    if not 4 <= args.context <= longest:
        raise BenchError(
            f"--context must be from 4 to {longest}, so as to fit in --tokens and in the model."
        )
    tokenizer = Tokenizer.load(checkpoint.folder)
    with _reference_folder(args.reference_dir) as folder:
        texts = []
        for file in args.text:
            windows = scoring.read_windows(file, tokenizer, args.tokens, args.context)
            key = repr((checkpoint.fingerprint, args.reference, windows.tolist())).encode()
            name = f"reference-v{REFERENCE_VERSION}-{hashlib.sha256(key).hexdigest()[:24]}.logits"
            texts.append(text := EvalText(str(file), windows, folder / name))
            if for_peers and text.targets.size < _PEER_MIN_POSITIONS:
                raise BenchError(
                    f"{text.name} gives {text.targets.size} scored positions, and a peer needs "
                    f"{_PEER_MIN_POSITIONS}. Give a longer text, or more --tokens."
                )
        if missing := [text for text in texts if not text.file.exists()]:
            with _open_reference(checkpoint, args, progress) as predict:
                for text in track(missing, "Running the reference", progress):
                    text.record_reference(predict)
        yield texts


def find_reference(args: Namespace, progress: Progress) -> Checkpoint:
    """A quantized model is the reference only if it is named as that, as gpt-oss must be."""
    name = _float32_spec(args).model
    checkpoint = find_model(name, progress)
    own = stored_format(checkpoint)
    if own and (checkpoint.tensors.quantization or not args.reference_model):
        raise BenchError(
            f"{name} is quantized to {own}, so it cannot be the reference. Give --reference-model "
            "the float model that it was made from."
        )
    # transformers reads no GGUF here, and would download kernels for a quantized checkpoint.
    config = checkpoint.config
    if args.reference != "native" and (
        is_gguf(config) or declared_quantization(config) is not None
    ):
        raise BenchError(f"{name} is GGUF or quantized, so it needs --reference native.")
    return checkpoint


def _float32_spec(args: Namespace) -> BenchSpec:
    return BenchSpec(args.reference_model or args.model, "none", args.threads)


@contextmanager
def _open_reference(
    checkpoint: Checkpoint, args: Namespace, progress: Progress
) -> Iterator[Predict]:
    if args.reference == "native":
        with closing(_float32_spec(args).load_backend(checkpoint, progress)) as backend:
            yield partial(scoring.backend_logits, backend)
    elif find_spec("torch") and find_spec("transformers"):
        from skipstone.bench.quality.reference import open_transformers

        threads = args.threads or machine.default_threads()
        with open_transformers(checkpoint.folder, threads) as predict:
            yield predict
    else:
        raise BenchError(
            "This reference needs torch and transformers. In Skipstone's folder: "
            "pip install '.[torch]'"
        )


@contextmanager
def _reference_folder(kept: Path | None) -> Iterator[Path]:
    try:
        with ExitStack() as stack:
            if kept:
                kept.mkdir(parents=True, exist_ok=True)
            yield kept or Path(stack.enter_context(tempfile.TemporaryDirectory("", "skipstone-")))
    except OSError as error:
        if error.errno is None:  # Raised by a library, not by the file system.
            raise
        raise BenchError(
            f"Cannot keep the reference's logits in {kept or tempfile.gettempdir()}: "
            f"{error.strerror}. Give --reference-dir a folder with room, or give fewer --tokens."
        ) from error
