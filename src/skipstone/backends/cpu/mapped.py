"""Detects that a memory-mapped file of weights has been truncated."""

from mmap import mmap

from skipstone.errors import ModelError
from skipstone.quantize.layout import Arrays


class MappedFiles:
    """Reading past such a file's end kills the process, or in its last page, gives zeros."""

    def __init__(self, arrays: Arrays) -> None:
        bases: dict[int, object] = {id(array.base): array.base for array in arrays.values()}
        self._mappings = [base for base in bases.values() if isinstance(base, mmap)]

    def check(self) -> None:
        if any(mapping.size() < len(mapping) for mapping in self._mappings):
            raise ModelError(
                "The file of packed weights was cut short while in use. Load the model again."
            )
