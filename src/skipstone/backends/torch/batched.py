"""The fast runner: every span of a pass in one call of the model, with keys and values in pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from skipstone._core import PAGE_TOKENS
from skipstone.backends.torch.attention import NAME, PagedAttention, UnbatchableError
from skipstone.backends.torch.model import TransformersModel
from skipstone.backends.torch.own_attention import use_own_attention
from skipstone.cache.pages import PagedStore
from skipstone.cache.store import Span

_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class BatchedRunner:
    """Takes over the model's attention, until `close`."""

    def __init__(self, model: TransformersModel, pages: int) -> None:
        network, config = model.network, model.config
        for kind in sorted(set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYERS):
            raise UnbatchableError(f"it has layers of the type {kind}")
        if getattr(network, "_is_stateful", False):
            raise UnbatchableError("it has recurrent state")
        # Llama 4 has this. It begins at positions too late for the check at start-up to see.
        if getattr(config, "attn_temperature_tuning", False):
            raise UnbatchableError("it scales its queries by their place in the pass")
        network.set_attn_implementation(NAME)
        if config._attn_implementation != NAME:
            use_own_attention(network, model.dtype)
            raise UnbatchableError("it has attention code of its own")
        self._model = model
        self._attention = PagedAttention(model.device, pages)
        for module in network.modules():
            vars(module)["paged_attention"] = self._attention
        self.resize(pages, prefix_cache=False)

    @property
    def bytes_per_token(self) -> int:
        """Known once a pass has run."""
        return sum(layer[0].nbytes for layer in self._attention.layers)

    def resize(self, pages: int, prefix_cache: bool) -> None:
        self._attention.resize(pages)
        copy_page = torch.inference_mode()(self._attention.copy_page)
        self.state = PagedStore(pages, PAGE_TOKENS, copy_page, prefix_cache)

    def run(self, spans: Sequence[Span], taps: Sequence[int]) -> tuple[Tensor, dict[int, Tensor]]:
        self._attention.begin(spans, self.state.pages)
        tokens = self._model.row([token for span in spans for token in span.tokens])
        positions = [at for s in spans for at in range(s.start, s.start + len(s.tokens))]
        output, tapped = self._model.run(
            taps,
            input_ids=tokens,
            position_ids=self._model.row(positions),
            # Without one, transformers would look for sequences in the row, and mask by row.
            attention_mask=torch.ones_like(tokens),
            use_cache=False,
        )
        return output.last_hidden_state[0], tapped

    def close(self) -> None:
        self._attention.resize(0)
        use_own_attention(self._model.network, self._model.dtype)
