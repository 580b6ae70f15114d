"""The stored format: a safetensors file of `token_ids` and `hidden_states`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from skipstone.backends.protocol import Floats
from skipstone.errors import SkipstoneError
from skipstone.storage.safetensors import TensorSpec, encode_header

# Raise it when a tensor or a key of the metadata is removed or changes its meaning.
FORMAT_VERSION = 1


class ExportError(SkipstoneError):
    """One request's states could not be saved."""


@dataclass(frozen=True, kw_only=True)
class HiddenStatesSpec:
    """The model and layers that hidden states come from, and their encoding as a file."""

    model: str
    quantization: str
    layers: tuple[int, ...]
    hidden_size: int

    def file_bytes(self, tokens: int) -> int:
        """An upper bound on the size of a file of this many tokens."""
        return len(self._header(tokens, tokens)) + tokens * (8 + self._row_bytes)

    def encode(
        self, token_ids: Sequence[int], prompt_tokens: int, states: Iterable[Floats]
    ) -> Iterator[bytes]:
        """The file in pieces, from states of [rows, layers, hidden].

        The safetensors library's writer would copy the whole tensor, and cannot be cancelled.
        """
        yield self._header(len(token_ids), prompt_tokens)
        yield np.array(token_ids, "<i8").tobytes()
        written = 0
        for rows in states:
            if not np.isfinite(rows).all():
                raise ExportError("The model's hidden states overflowed. Check its weights.")
            piece = rows.astype("<f4", copy=False).tobytes()
            written += len(piece)
            yield piece
        if written != len(token_ids) * self._row_bytes:
            raise ExportError("The engine did not give one row of states for each token.")

    @property
    def _row_bytes(self) -> int:
        return 4 * len(self.layers) * self.hidden_size

    def _header(self, tokens: int, prompt_tokens: int) -> bytes:
        metadata = {
            "format": "pt",  # Some readers refuse metadata that lacks it.
            "skipstone_hidden_states_version": str(FORMAT_VERSION),
            "model": self.model,
            "quantization": self.quantization,
            "layers": json.dumps(self.layers),
            "prompt_tokens": str(prompt_tokens),
        }
        tensors = {
            "token_ids": TensorSpec("I64", (tokens,)),
            "hidden_states": TensorSpec("F32", (tokens, len(self.layers), self.hidden_size)),
        }
        return encode_header(tensors, metadata)
