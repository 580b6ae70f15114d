"""The libraries that Skipstone is compared with. Their models are made in child processes."""

import time
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tokenizers

from skipstone.backends.protocol import Floats
from skipstone.checkpoint.hub.failures import translate_errors
from skipstone.checkpoint.hub.names import HubName

_BATCH_SIZES = (4, 8, 16, 32, 64)


class Timed(NamedTuple):
    seconds: float
    values: Floats  # A vector for each text, or a score for each pair.


# Takes texts or pairs, and the size of a batch.
Peer: TypeAlias = Callable[[Sequence[Any], int], Timed]


def best_batch_size(peer: Peer, items: Sequence[Any]) -> int:
    """Each size is tried once. The first run is not counted, since it loads and allocates."""
    peer(items[: _BATCH_SIZES[-1]], _BATCH_SIZES[-1])
    sizes = [size for size in _BATCH_SIZES if size < 2 * len(items)] or [1]
    return min(sizes, key=lambda size: peer(items, size).seconds)


def torch_embedder(folder: Path, threads: int, max_tokens: int) -> Peer:
    model = _sentence_transformers(threads).SentenceTransformer(str(folder), device="cpu").float()
    model.max_seq_length = max_tokens
    return _timed(lambda texts, size: model.encode(list(texts), batch_size=size))


def torch_reranker(folder: Path, threads: int, max_tokens: int) -> Peer:
    library = _sentence_transformers(threads)
    model = library.CrossEncoder(str(folder), device="cpu", max_length=max_tokens).float()

    logits = import_module("torch").nn.Identity()
    return _timed(lambda pairs, size: model.predict(pairs, batch_size=size, activation_fn=logits))


def _sentence_transformers(threads: int) -> Any:
    """Its `encode` and `predict` sort their inputs by length."""
    import_module("torch").set_num_threads(threads)
    import_module("transformers").utils.logging.disable_progress_bar()
    return import_module("sentence_transformers")


def find_onnx(name: str) -> Path:
    """A file, or `owner/name/path.onnx` on the Hugging Face Hub."""
    parts = name.split("/", 2)
    if Path(name).exists() or len(parts) < 3 or not parts[0].strip("."):
        return Path(name)
    repo = "/".join(parts[:2])
    with translate_errors(HubName(repo)):
        return Path(import_module("huggingface_hub").hf_hub_download(repo, parts[2]))


def onnx_embedder(
    file: Path, tokenizer_json: str, threads: int, max_tokens: int, cls: bool
) -> Peer:
    """An export gives a row for each token. With `cls` the first is kept, and else their mean."""
    runtime = import_module("onnxruntime")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()  # All of its graph optimisations are on by default.
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    input_names = [each.name for each in session.get_inputs()]
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json)
    tokenizer.enable_truncation(max_tokens)

    def run_batch(texts: Sequence[list[int]]) -> Floats:
        mask = np.arange(max(map(len, texts))) < np.array([[len(text)] for text in texts])
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(texts)
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        inputs["token_type_ids"] = np.zeros_like(ids)
        rows = session.run(None, {name: inputs[name] for name in input_names})[0]
        pooled: Floats = rows[:, 0] if cls else (mask[:, None].astype(np.float32) @ rows)[:, 0]
        return pooled

    def embed(texts: Sequence[str], size: int) -> Floats:
        ids = [each.ids for each in tokenizer.encode_batch_fast(list(texts))]
        order = np.argsort([len(each) for each in ids])  # So that batches need little padding.
        batches = (order[at : at + size] for at in range(0, len(order), size))
        pooled = np.concatenate([run_batch([ids[index] for index in batch]) for batch in batches])
        vectors: Floats = pooled[np.argsort(order)]
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    return _timed(embed)


def _timed(run: Callable[[Sequence[Any], int], Any]) -> Peer:
    def timed(items: Sequence[Any], batch_size: int) -> Timed:
        start = time.perf_counter()
        values = run(items, batch_size)
        return Timed(time.perf_counter() - start, np.asarray(values, np.float32))

    return timed
