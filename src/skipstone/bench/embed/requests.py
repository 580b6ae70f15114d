"""Timed requests for embeddings and scores. The time covers the client's work too."""

import base64
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.bench.embed.peers import Timed
from skipstone.bench.harness.servers import ServerAddress

# The server computes one request while the client reads the last and sends the next.
REQUESTS_AT_ONCE = 2


@dataclass(frozen=True)
class PoolingClient:
    """Its methods take the same arguments as a peer does: `size` inputs go in each request."""

    address: ServerAddress
    model: str

    def embed(self, texts: Sequence[str], size: int) -> Timed:
        return _in_requests(self._embed, texts, size)

    def rerank(self, pairs: Sequence[tuple[str, str]], size: int) -> Timed:
        """Gives logits. The pairs of one request must have the same query."""
        return _in_requests(self._rerank, pairs, size)

    def _embed(self, texts: Sequence[str]) -> Floats:
        reply = self._post("embeddings", {"input": texts, "encoding_format": "base64"})
        data = b"".join(base64.b64decode(each["embedding"]) for each in reply["data"])
        return np.frombuffer(data, np.float32).reshape(len(texts), -1)

    def _rerank(self, pairs: Sequence[tuple[str, str]]) -> Floats:
        body = {"query": pairs[0][0], "documents": [document for _, document in pairs]}
        results = self._post("rerank", body | {"return_documents": False, "use_activation": False})[
            "results"
        ]
        results.sort(key=lambda result: result["index"])
        return np.array([result["relevance_score"] for result in results], np.float32)

    def _post(self, route: str, body: dict[str, Any]) -> Any:
        return self.address.post(route, body | {"model": self.model, "truncate_prompt_tokens": -1})


def _in_requests(send: Callable[[Sequence[Any]], Floats], items: Sequence[Any], size: int) -> Timed:
    start = time.perf_counter()
    if len(items) <= size:
        values = send(items)
    else:
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            parts = (items[at : at + size] for at in range(0, len(items), size))
            values = np.concatenate(list(pool.map(send, parts)))
    return Timed(time.perf_counter() - start, values)
