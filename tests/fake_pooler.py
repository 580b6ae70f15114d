"""An embedder or a reranker without weights. A text's row derives from its tokens alone."""

import threading
import zlib
from pathlib import Path

import numpy as np

from skipstone.errors import RequestError
from skipstone.pooling.base import Pooler, PoolingInfo, PoolingJob, TokenizedText
from skipstone.pooling.requests import EmbedRequest
from tests.fake_backend import byte_tokenizer

POISON = 255  # A pass with this token fails. No text has it, since it is not in UTF-8.


def fake_row(token_ids, width=8):
    return np.random.default_rng(zlib.crc32(bytes(token_ids))).standard_normal(width, np.float32)


class FakePooler(Pooler):
    """`passes` has each pass's texts. With `gated`, a pass waits for `allow`."""

    def __init__(self, task="embed", *, max_model_len=64, multiply_adds=10**12, gated=False):
        self.info = PoolingInfo(
            task=task,
            max_model_len=max_model_len,
            width=8 if task == "embed" else 1,
            prompt_names=(),
            quantization="none",
            isa="fake",
            threads=1,
            weight_bytes=1000,
            multiply_adds=multiply_adds,
        )
        self.tokenizer = byte_tokenizer()
        self.folder = Path("fake")
        self.passes, self.closed = [], False
        self.entered = threading.Semaphore(0)
        self._gate = threading.Semaphore(0 if gated else 2**30)

    def allow(self, passes=1):
        self._gate.release(passes)

    def allow_all(self):
        gate, self._gate = self._gate, threading.Semaphore(2**30)
        gate.release()

    def prepare(self, request):
        embeds = isinstance(request, EmbedRequest)
        texts = request.texts if embeds else [" ".join(pair) for pair in request.pairs]
        ids = [list(text.encode() if isinstance(text, str) else text) for text in texts]
        if any(len(text) > self.info.max_model_len for text in ids):
            raise RequestError("A text is too long.")
        finish = (lambda rows: rows) if embeds else (lambda rows: rows[:, 0])
        return PoolingJob(texts=[TokenizedText(text) for text in ids], finish=finish)

    def run(self, texts, pause=None):
        gate = self._gate
        self.passes.append([bytes(text.token_ids) for text in texts])
        self.entered.release()
        assert gate.acquire(timeout=60)
        if any(POISON in text.token_ids for text in texts):
            raise RuntimeError("poisoned")
        return np.stack([fake_row(text.token_ids, self.info.width) for text in texts])

    def close(self):
        self.closed = True
