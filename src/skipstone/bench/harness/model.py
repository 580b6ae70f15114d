"""What the benchmarks need to know of a model before they start a server on it."""

import random
import re
from dataclasses import dataclass
from pathlib import Path

from skipstone.backends.cpu import CpuBackend, load_backend
from skipstone.bench.harness.results import BenchError, Subject
from skipstone.bench.machine import ModelCost
from skipstone.checkpoint.hub import resolve_model
from skipstone.checkpoint.reader import Checkpoint
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import describe
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Progress


class Words:
    """Prompts of random whole words, as token ids, so that their lengths are exact."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pieces = {token: tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)}
        self._ids = [token for token, piece in pieces.items() if re.fullmatch(rb" ?[a-z]+", piece)]
        if not self._ids:
            raise BenchError("The tokenizer has no Latin words for prompts. Use another model.")
        # Not seeded: a peer that outlives one run would have the next run's prompts in its cache.
        self._random = random.Random()
        self._tokenizer = tokenizer
        self.forced_id = self._ids[-1]
        self.forced_text = pieces[self.forced_id].decode().strip()

    def prompt(self, tokens: int) -> list[int]:
        return self._random.choices(self._ids, k=tokens)

    def text(self, tokens: int) -> str:
        """A prompt of that many tokens too, for a server that takes no ids."""
        encode, words = self._tokenizer.encode, []
        frame = len(encode(""))
        for token in self.prompt(100 * tokens):
            word = self._tokenizer.token_bytes(token).decode()
            if word.startswith(" ") and encode(word, add_special_tokens=False) == [token]:
                words.append(word)
                if frame + len(words) == tokens:
                    return "".join(words)
        raise BenchError("The tokenizer has too few whole words for prompts. Use another model.")


@dataclass(frozen=True)
class ModelFacts:
    folder: Path
    words: Words
    threads: int
    isa: str
    max_model_len: int
    weight_bytes: int
    page_size: int
    kv_bytes_per_token: int


def find_model(name: str, progress: Progress) -> Checkpoint:
    return Checkpoint(resolve_model(name, progress, check=describe))


def check_loadable(checkpoint: Checkpoint) -> None:
    """Refuse what the engine would, before transformers spends minutes on it."""
    checkpoint.require_all(make_plan(describe(checkpoint.config)).tensors())


def context_of(checkpoint: Checkpoint) -> int:
    return make_plan(describe(checkpoint.config)).context


def open_backend(
    checkpoint: Checkpoint, subject: Subject, progress: Progress, *, prefix_cache: bool = True
) -> CpuBackend:
    return load_backend(
        checkpoint,
        quantization=subject.quantization,
        threads=subject.threads,
        kv_cache_dtype=subject.kv_cache_dtype,
        prefix_cache=prefix_cache,
        progress=progress,
    )


def cost_of(backend: CpuBackend) -> ModelCost:
    return ModelCost(
        weight_bytes_per_step=backend.cost.weight_bytes_per_step,
        kv_bytes_per_token=backend.info.kv_bytes_per_token,
        layer_macs_per_token=backend.cost.layer_macs_per_token,
        head_macs_per_token=backend.cost.head_macs_per_token,
        attention_macs_per_pair=backend.cost.attention_macs_per_pair,
        product_kind="float32" if backend.info.quantization == "none" else "int8",
        attention_kind="int16",
    )


def prepare_model(subject: Subject, progress: Progress) -> ModelFacts:
    """Download and pack the model here, with progress, so that a server's start is a warm one."""
    checkpoint = find_model(subject.model, progress)
    backend = open_backend(checkpoint, subject, progress)
    try:
        return ModelFacts(
            folder=checkpoint.folder,
            words=Words(Tokenizer.load(checkpoint.folder)),
            threads=backend.info.threads,
            isa=backend.info.isa,
            max_model_len=backend.info.max_model_len,
            weight_bytes=backend.info.weight_bytes,
            page_size=backend.state.stats().page_size,
            kv_bytes_per_token=backend.info.kv_bytes_per_token,
        )
    finally:
        backend.close()
