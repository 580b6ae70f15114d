"""Embedding and reranking over HTTP, beside PyTorch and ONNX Runtime in process."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from skipstone.bench.embed import peers
from skipstone.bench.embed.engines import (
    ONNX,
    SKIPSTONE,
    TORCH,
    Workload,
    compare_engines,
    correlation,
    cosines,
)
from skipstone.bench.embed.passages import MAX_WORDS, MIN_WORDS, make_passages, query_for
from skipstone.bench.embed.requests import REQUESTS_AT_ONCE, PoolingClient
from skipstone.bench.embed.sharing import measure_sharing
from skipstone.bench.embed.tables import draw
from skipstone.bench.harness.children import require_package, run_child
from skipstone.bench.harness.model import BenchSpec, PackedModel
from skipstone.bench.harness.results import BenchError, Report, new_report
from skipstone.bench.harness.servers import ServerAddress
from skipstone.bench.machine import probe_limits
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.sentence.pipeline import read_pipeline
from skipstone.checkpoint.sentence.stages import Dense
from skipstone.load_options import LoadOptions
from skipstone.pooling.loading import load_pooler
from skipstone.pooling.requests import EmbedRequest, ScoreRequest, Truncation
from skipstone.types import Progress

__all__ = ["draw", "measure"]

_ONNX_EXPORTS = {
    "sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx"
}
_EMBED_REQUEST_SIZE, _RERANK_REQUEST_SIZE = 64, 16
_EMBED_QUERIES, _RERANK_QUERIES = 30, 3
_METHOD = (
    f"Passages have {MIN_WORDS} to {MAX_WORDS} words, and every engine gets the same ones in every "
    "round. A rate is their tokens, without padding, over the time from texts to vectors. "
    f"Skipstone gets them over HTTP, unsorted, {REQUESTS_AT_ONCE} requests at a time, and answers "
    "in base64. Latency is a round's median for one query of 8 words; for a reranker, with "
    f"{_RERANK_REQUEST_SIZE} passages.",
    "Each peer is called in a process of its own, which sleeps between its trials. It has the same "
    "threads, batches sorted by length, and the batch size that was fastest in a first run. "
    "PyTorch is sentence-transformers in float32, which cosines and correlations are taken with. "
    "The engines' order changes every round, and ratios are taken within a round.",
    "The limit is the machine's measured rate of multiply-adds in the weights' format, over those "
    "of the model's matrices for one token. It leaves out attention and all other work.",
)
_SHARING_METHOD = (
    "A gap is the time between two chunks of a reply that repeats one word, as the client sees "
    "them. Speculation is off."
)


class _PackedPooler:
    """Downloads and packs a model here, with progress, so that the server starts warm."""

    def __init__(
        self, name: str, args: Namespace, request: EmbedRequest | ScoreRequest, progress: Progress
    ) -> None:
        options = LoadOptions(quantization=args.quantization, threads=args.threads)
        with closing(load_pooler(name, options, progress=progress)) as pooler:
            if isinstance(request, ScoreRequest) and pooler.info.task != "score":
                raise BenchError(f"{name} is not a reranker. Give --reranker one.")
            self.tokens = pooler.prepare(request).num_tokens
        self.name, self.info = name, pooler.info
        self.folder, self.tokenizer = pooler.folder, pooler.tokenizer

    def peer_arguments(self) -> tuple[Path, int, int]:
        return self.folder, self.info.threads, self.info.max_model_len


def measure(args: Namespace, progress: Progress) -> Report:
    passages = make_passages(args.texts, args.field, args.passages)
    onnx_file = _check_peers(args)
    request = EmbedRequest(texts=passages, truncation=Truncation())
    embedder = _PackedPooler(args.model, args, request, progress)
    pairs, size = [], _RERANK_REQUEST_SIZE
    for index, passage in enumerate(passages[: max(size, len(passages) // 2)]):
        pairs.append((query_for(passages[index - index % size]), passage))
    scoring = ScoreRequest(pairs=pairs, truncation=Truncation())
    reranker = _PackedPooler(args.reranker, args, scoring, progress) if args.reranker else None
    chat_spec = BenchSpec(args.chat_model, args.quantization, args.threads)
    chat = PackedModel(chat_spec, progress) if args.chat_model else None

    first, *others = filter(None, (args.chat_model, args.model, args.reranker))
    limits, results = probe_limits(args.threads, 2, quick=True), dict[str, Any]()
    with BenchSpec(first, args.quantization, args.threads).serve(beside=others) as server:
        address = server.address
        results["embedder"] = _embedding(address, embedder, passages, onnx_file, args, progress)
        if reranker:
            results["reranker"] = _reranking(address, reranker, pairs, args, progress)
        if chat:
            client = PoolingClient(address, embedder.name)

            def embed() -> float:
                return embedder.tokens / client.embed(passages, _EMBED_REQUEST_SIZE).seconds

            sharing = measure_sharing(address, chat.prompts, embed, args.rounds, progress)
            results["sharing"] = {"model": args.chat_model, **sharing}
    limits = limits.best(probe_limits(args.threads, 2, quick=True))
    for key, model in (("embedder", embedder), ("reranker", reranker)):
        if model:
            kind = "float32" if model.info.quantization == "none" else "int8"
            results[key]["limit_tokens_per_s"] = limits.macs_per_s[kind] / model.info.multiply_adds
    return new_report(
        "embed",
        [*_METHOD, *([_SHARING_METHOD] if chat else [])],
        model=args.model,
        quantization=embedder.info.quantization,
        isa=embedder.info.isa,
        threads=embedder.info.threads,
        rounds=args.rounds,
        texts=str(args.texts) if args.texts else None,
        **results,
    )


def _check_peers(args: Namespace) -> Path | None:
    """Returns the ONNX file, if that is a peer."""
    if "torch" in args.peers:
        require_package("sentence_transformers", "sentence-transformers")
    if "onnx" not in args.peers:
        return None
    require_package("onnxruntime", "onnxruntime")
    if not (name := args.onnx or _ONNX_EXPORTS.get(args.model)):
        raise BenchError(f"Give --onnx an export of {args.model}, or leave onnx out of --peers.")
    if not (file := peers.find_onnx(name)).is_file():
        raise BenchError(f"There is no file {file}. Check the path after --onnx.")
    return file


def _embedding(
    address: ServerAddress,
    model: _PackedPooler,
    passages: Sequence[str],
    onnx_file: Path | None,
    args: Namespace,
    progress: Progress,
) -> dict[str, Any]:
    workload = Workload(
        name="embedding",
        items=passages,
        tokens=model.tokens,
        request_size=_EMBED_REQUEST_SIZE,
        queries=[[query_for(passage)] for passage in passages[:_EMBED_QUERIES]],
        compare=cosines,
    )
    engines: dict[str, peers.Peer] = {SKIPSTONE: PoolingClient(address, model.name).embed}
    with ExitStack() as stack:
        if "torch" in args.peers:
            child = run_child(TORCH, peers.torch_embedder, *model.peer_arguments())
            engines[TORCH] = stack.enter_context(child)
        if onnx_file:
            tokenizer, cls = model.tokenizer.to_json(), _pools_first_token(model.folder)
            _, threads, max_tokens = model.peer_arguments()
            arguments = (onnx_file, tokenizer, threads, max_tokens, cls)
            engines[ONNX] = stack.enter_context(run_child(ONNX, peers.onnx_embedder, *arguments))
        return _figures(model, engines, workload, args.rounds, progress)


def _reranking(
    address: ServerAddress,
    model: _PackedPooler,
    pairs: Sequence[tuple[str, str]],
    args: Namespace,
    progress: Progress,
) -> dict[str, Any]:
    size = _RERANK_REQUEST_SIZE
    workload = Workload(
        name="reranking",
        items=pairs,
        tokens=model.tokens,
        request_size=size,
        queries=[pairs[at : at + size] for at in range(0, len(pairs), size)][:_RERANK_QUERIES],
        compare=correlation,
    )
    engines: dict[str, peers.Peer] = {SKIPSTONE: PoolingClient(address, model.name).rerank}
    with ExitStack() as stack:
        if "torch" in args.peers:
            child = run_child(TORCH, peers.torch_reranker, *model.peer_arguments())
            engines[TORCH] = stack.enter_context(child)
        return _figures(model, engines, workload, args.rounds, progress)


def _figures(
    model: _PackedPooler,
    engines: dict[str, peers.Peer],
    workload: Workload,
    rounds: int,
    progress: Progress,
) -> dict[str, Any]:
    figures = compare_engines(engines, workload, rounds, progress)
    sizes = {"passages": len(workload.items), "tokens": workload.tokens}
    return {"model": model.name, **sizes, "engines": figures}


def _pools_first_token(folder: Path) -> bool:
    pipeline = read_pipeline(folder, Checkpoint(folder, pooling=True).config, "embed")
    modes = pipeline.pooling.modes if pipeline.pooling else ()
    if modes not in (("mean",), ("cls",)) or any(
        isinstance(each, Dense) for each in pipeline.stages
    ):
        raise BenchError(
            "The ONNX peer only takes the mean or the first token, and this model does more. "
            "Leave onnx out of --peers."
        )
    return modes == ("cls",)
