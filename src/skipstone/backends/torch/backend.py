"""A model of transformers behind the engine's protocol."""

from collections.abc import Sequence

import torch
from torch import Tensor

import skipstone._core as _core
from skipstone.backends.cpu.sampler import NativeSampler
from skipstone.backends.protocol import Floats, Pass
from skipstone.backends.torch.batched import Batched
from skipstone.backends.torch.decoder import Decoder
from skipstone.backends.torch.products import packed_bytes
from skipstone.backends.torch.trial import Path
from skipstone.cache.pages import PagedStore
from skipstone.cache.store import Span

# The core's threads and torch's both spin while they wait, and so slow each other. Where the core
# has the products, torch gets more than one thread only for this many pairs of attention.
_PARALLEL_PAIRS = 1 << 16


class TorchBackend:
    backend = "torch"
    quantization = "none"
    drafter = None

    def __init__(
        self,
        runtime: _core.Runtime,
        decoder: Decoder,
        path: Path,
        max_model_len: int,
        weight_bytes: int,
    ) -> None:
        self._decoder, self._path = decoder, path
        self.batched = isinstance(path, Batched)
        self.state: PagedStore = path.state
        self.sampler = NativeSampler(runtime)
        self.vocab_size, self.max_model_len = decoder.vocab_size, max_model_len
        self.num_layers, self.hidden_size = decoder.num_layers, decoder.hidden_size
        self.threads, self.isa = runtime.threads, f"PyTorch {decoder.device.type}"
        self.device = decoder.device.type
        self.weight_bytes = weight_bytes
        self.kv_bytes_per_token = path.bytes_per_token
        # Experts, for one, are not linear layers, and stay with torch.
        tables = [
            each for each in decoder.network.modules() if isinstance(each, torch.nn.Embedding)
        ]
        packed = packed_bytes(decoder.network)
        in_torch = self.weight_bytes - packed - sum(table.weight.nbytes for table in tables)
        self._core_has_products = in_torch < packed // 8

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span], taps: Sequence[int] = ()) -> Pass:
        pairs = sum(len(span.tokens) * (span.start + len(span.tokens)) for span in spans)
        self._use_threads(pairs)
        hidden, tapped = self._path.run(spans, taps)
        rows: list[int] = []
        end = 0
        for span in spans:
            end += len(span.tokens)
            rows += range(end - span.outputs, end)
        outputs = _floats(hidden if len(rows) == end else hidden[rows])
        return Pass(outputs, {tap: _floats(states) for tap, states in tapped.items()})

    @torch.inference_mode()
    def head(self, hidden: Floats) -> Floats:
        self._use_threads(0)
        decoder = self._decoder
        return _floats(decoder.head(torch.from_numpy(hidden).to(decoder.device, decoder.dtype)))

    def close(self) -> None:
        if "_path" in vars(self):
            self._path.close()
            del self._path, self._decoder, self.sampler
            self.state = PagedStore(0, self.state.page_size, lambda _source, _target: None)
            torch.cuda.empty_cache()

    def _use_threads(self, pairs: int) -> None:
        wanted = 1 if self._core_has_products and pairs < _PARALLEL_PAIRS else self.threads
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)


def _floats(tensor: Tensor) -> Floats:
    return tensor.to("cpu", torch.float32).contiguous().numpy()
