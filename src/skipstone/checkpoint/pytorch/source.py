"""PyTorch's own format: pytorch_model.bin, or shards with an index."""

from collections.abc import Iterator
from pathlib import Path

from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.checkpoint.stored import StoredTensor


class PickleSource(SafetensorsSource):
    """Only the list of tensors is stored otherwise. Their values are read in the same way."""

    MARKERS = ("pytorch_model.bin", "pytorch_model.bin.index.json")

    def _read_header(self, file: Path) -> Iterator[tuple[str, StoredTensor]]:
        # Imported here, since few models need it and its imports are slow.
        from skipstone.checkpoint.pytorch.file import list_tensors

        with self._reading(file):
            yield from list_tensors(file)
