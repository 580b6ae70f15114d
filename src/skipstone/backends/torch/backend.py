"""A model of transformers behind the engine's protocol."""

from collections.abc import Sequence

import torch
from torch import Tensor

import skipstone._core as _core
from skipstone.backends.cpu.sampler import CpuSampler
from skipstone.backends.protocol import Backend, BackendInfo, Floats, Pass
from skipstone.backends.torch.batched import Batched
from skipstone.backends.torch.linear import packed_bytes
from skipstone.backends.torch.model import Decoder
from skipstone.backends.torch.selection import Path
from skipstone.cache.pages import PagedStore
from skipstone.cache.store import Span

# The core's threads and torch's both spin while they wait, and so slow each other. Where the core
# has the products, torch gets more than one thread only for this many pairs of attention.
_PARALLEL_PAIRS = 1 << 16


class TorchBackend(Backend):
    state: PagedStore

    def __init__(
        self,
        runtime: _core.Runtime,
        decoder: Decoder,
        path: Path,
        max_model_len: int,
        weight_bytes: int,
    ) -> None:
        self._decoder, self._path = decoder, path
        self.state = path.state
        self.sampler = CpuSampler(runtime)
        self.info = BackendInfo(
            name="torch",
            device=decoder.device.type,
            isa=f"PyTorch {decoder.device.type}",
            threads=runtime.threads,
            quantization="none",
            vocab_size=decoder.vocab_size,
            max_model_len=max_model_len,
            num_layers=decoder.num_layers,
            hidden_size=decoder.hidden_size,
            weight_bytes=weight_bytes,
            kv_bytes_per_token=path.bytes_per_token,
            # On the serial path, each rejected draft would cost a pass over the whole text.
            max_draft_tokens=None if isinstance(path, Batched) else 0,
        )
        # Experts, for one, are not linear layers, and stay with torch.
        tables = [
            each for each in decoder.network.modules() if isinstance(each, torch.nn.Embedding)
        ]
        packed = packed_bytes(decoder.network)
        in_torch = weight_bytes - packed - sum(table.weight.nbytes for table in tables)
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
        wanted = 1 if self._core_has_products and pairs < _PARALLEL_PAIRS else self.info.threads
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)


def _floats(tensor: Tensor) -> Floats:
    return tensor.to("cpu", torch.float32).contiguous().numpy()
