"""What is asked of a back end to run an encoder: a text's, a pooling head or a vision tower."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from skipstone.backends.protocol import Floats


@dataclass(frozen=True, slots=True)
class EncoderBatch:
    """Whole sequences, one after the other."""

    lengths: Sequence[int]  # The rows of each, at least 1.
    # By the names in the graph: float32 for an `Input`, and int32 for the others.
    inputs: Mapping[str, NDArray[Any]]
    pool_from: Sequence[int] | None = None  # Pooling leaves out each sequence's rows before this.


class Encoder(Protocol):
    """A packed graph. One thread at a time may call it."""

    @property
    def weight_bytes(self) -> int: ...

    def run(self, batch: EncoderBatch) -> Floats:
        """The graph's value: a row for each of the batch's, unless they are merged or pooled."""

    def close(self) -> None: ...
