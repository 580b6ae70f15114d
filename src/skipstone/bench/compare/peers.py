"""The sides of a comparison that time themselves, in a program that is run for each turn."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from skipstone.bench import quality
from skipstone.bench.compare.engines import Name, Side
from skipstone.bench.harness.results import BenchError
from skipstone.bench.harness.servers import output_of
from skipstone.bench.harness.workloads import Load, Rates
from skipstone.bench.quality.scoring import Text, score
from skipstone.storage.cache_dir import cache_dir
from skipstone.types import Progress

METHOD = (
    "llama.cpp and ik_llama.cpp time themselves with llama-batched-bench, which neither samples "
    "nor detokenises, so the comparison favours them. ik_llama.cpp repacks its weights (-rtr). "
    "Each runs with flash attention on and off, and counts with its better result. OpenVINO GenAI "
    "runs its continuous-batching pipeline, greedy, with its default settings, after an untimed "
    "run of other prompts of the same length, or of 512 tokens if that is less."
)

_FORMAT = re.compile(r"(?<![a-z0-9])(?:I?Q|INT|B?F)(\d+)(?:_[a-z0-9]+)*$", re.IGNORECASE)
_CONTEXT_STEP = 256  # llama.cpp rounds each stream's share of the context to this.
_DRIVER = str(Path(__file__).with_name("openvino_driver.py"))


class Llama:
    """llama.cpp, or a fork with the same programs."""

    def __init__(
        self, engine: str, programs: Path, file: Path, flash: str, options: Sequence[str]
    ) -> None:
        label, self.small = format_of(file)
        self.name = Name(engine, label, f"flash attention {flash}")
        self._programs = programs
        self._options = ["--model", str(file), "--flash-attn", flash, *options]
        self._program("llama-batched-bench")

    def open(self, stack: ExitStack, progress: Progress) -> None:
        pass

    def run(self, load: Load) -> Rates:
        each = -(-(load.prompt_tokens + load.new_tokens) // _CONTEXT_STEP) * _CONTEXT_STEP
        words = [self._program("llama-batched-bench"), *self._options]
        return _timed(self.name, [*words, "--ctx-size", str(load.streams * each)], load)

    def score(self, texts: Sequence[Text], progress: Progress) -> list[dict[str, Any]]:
        words = [self._program("llama-perplexity"), *self._options]
        return quality.score_program(str(self.name), words, texts, progress)

    def _program(self, name: str) -> str:
        if not (found := shutil.which(str(self._programs.absolute() / name))):
            raise BenchError(
                f"{self._programs} has no program {name}. Name the folder of "
                f"{self.name.engine}'s programs, such as build/bin."
            )
        return found


class OpenVino:
    """OpenVINO GenAI, run by the Python that it is installed for, on a GGUF file or an export."""

    def __init__(self, python: Path, model: Path, threads: int) -> None:
        label, self.small = format_of(model)
        self.name = Name("OpenVINO GenAI", label)
        self._model = self._folder = model
        # Isolated, so that this package's modules cannot shadow those that the driver imports.
        self._driver = [str(python), "-I", _DRIVER, "--threads", str(threads)]

    def open(self, stack: ExitStack, progress: Progress) -> None:
        """Converts a GGUF file once, which would otherwise take much of every turn."""
        if self._model.is_dir():
            return
        stat = self._model.stat()
        key = repr((self._driver[0], self._model.resolve(), stat.st_size, stat.st_mtime_ns))
        self._folder = cache_dir() / f"openvino-{hashlib.sha256(key.encode()).hexdigest()[:12]}"
        if not self._folder.exists():
            progress(f"Converting for {self.name}", 0, 1)
            output_of(str(self.name), self._command("convert", str(self._model.resolve())))
            progress(f"Converting for {self.name}", 1, 1)

    def run(self, load: Load) -> Rates:
        return _timed(self.name, self._command("time"), load)

    def score(self, texts: Sequence[Text], progress: Progress) -> list[dict[str, Any]]:
        files = self._model.glob("openvino_model.bin") if self._model.is_dir() else [self._model]
        facts = {"weight_bytes": sum(file.stat().st_size for file in files), "step_bytes": None}
        return [
            facts | self._score(t) for t in quality.each(texts, f"Scoring {self.name}", progress)
        ]

    def _score(self, text: Text) -> dict[str, Any]:
        with tempfile.TemporaryDirectory(dir=text.file.parent) as folder:
            tokens, logits = Path(folder, "tokens.npy"), Path(folder, "logits")
            np.save(tokens, text.windows[:, :-1])
            rows = str(text.targets.shape[1])
            output_of(str(self.name), self._command("predict", str(tokens), rows, str(logits)))
            with logits.open("rb") as stream:
                return score(text, lambda _tokens, _rows: np.load(stream))

    def _command(self, action: str, *arguments: str) -> list[str]:
        return [*self._driver, "--model", str(self._folder.absolute()), action, *arguments]


def peer_sides(
    models: Sequence[Path],
    *,
    llama_cpp: Path | None,
    ik_llama_cpp: Path | None,
    openvino: Path | None,
    flash_attention: Sequence[str],
    threads: int,
) -> Iterator[Side]:
    if bool(models) != bool(llama_cpp or ik_llama_cpp or openvino):
        raise BenchError(
            "Peers need both their model files (--peer-model) and their programs (--llama-cpp, "
            "--ik-llama-cpp or --openvino). Give both, or neither."
        )
    if len({format_of(model) for model in models}) < len(models):
        raise BenchError("Two of --peer-model have one format. Give the files of one model.")
    for model in models:
        if not model.exists():
            raise BenchError(f"There is no {model}. Check --peer-model.")
        if model.is_dir() and not openvino:
            raise BenchError(f"{model} is a folder, which only --openvino reads. Name GGUF files.")
    options = ["--threads", str(threads), "--threads-batch", str(threads), "--n-gpu-layers", "0"]
    builds = [("llama.cpp", llama_cpp, options), ("ik_llama.cpp", ik_llama_cpp, [*options, "-rtr"])]
    for model in models:
        for engine, programs, flags in builds:
            if programs and model.is_file():
                yield from (Llama(engine, programs, model, each, flags) for each in flash_attention)
        if openvino:
            yield OpenVino(openvino, model, threads)


def format_of(model: Path) -> tuple[str, bool]:
    """The format that ends a model's name, and whether it has under 8 bits."""
    if not (found := _FORMAT.search(model.name.removesuffix(".gguf"))):
        raise BenchError(
            f"The name of {model} does not say its format. End it as in model-Q8_0.gguf or, for "
            "an OpenVINO folder, model-int8."
        )
    return found[0].upper(), int(found[1]) < 8


def _timed(name: Name, words: Sequence[str], load: Load) -> Rates:
    """Run a program that has llama-batched-bench's options and table."""
    # Its prompt gives no token, so each of its tokens is a step after our first.
    asked = [str(count) for count in (load.prompt_tokens, load.new_tokens - 1, load.streams)]
    output = output_of(str(name), [*words, "-npp", asked[0], "-ntg", asked[1], "-npl", asked[2]])
    cells = r"\|\s*{}\s*\|\s*{}\s*\|\s*{}\s*\|".format(*asked) + r"([^|\n]*)\|" * 5
    row = re.search(cells, output)
    try:
        rates = {"prompt": float(row[3] if row else "")}
        if row and load.new_tokens > 1:
            rates["decode"] = float(row[5])
        if all(0 < rate < float("inf") for rate in rates.values()):
            return rates
    except ValueError:
        pass
    tail = "\n".join(output.strip().splitlines()[-5:])
    raise BenchError(f"{name} gave no rate for the work that it was asked. Its last output: {tail}")
