"""A model's folder: its configuration, and its tensors in whichever format they are stored."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skipstone.checkpoint.derived import display_name
from skipstone.checkpoint.files import read_config, read_generation_config
from skipstone.checkpoint.fingerprint import fingerprint
from skipstone.checkpoint.gguf.source import GgufSource
from skipstone.checkpoint.kinds import check_kind, is_encoder, no_head_error, other_purpose
from skipstone.checkpoint.merged import MergedSource, describe_base, merged_parts
from skipstone.checkpoint.multimodal import text_config
from skipstone.checkpoint.pytorch.source import PickleSource
from skipstone.checkpoint.quantized import QuantizedSource
from skipstone.checkpoint.safetensors import SafetensorsSource
from skipstone.checkpoint.sentence.modules import transformer_folder
from skipstone.checkpoint.source import TensorSource
from skipstone.graph.values import Tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

# The checkpoint formats, in the order in which a folder is tested for them.
SOURCES: tuple[type[TensorSource], ...] = (
    GgufSource,
    QuantizedSource,
    SafetensorsSource,
    PickleSource,
)

_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def source_for(folder: Path) -> type[TensorSource]:
    """The folder's format. With none, the error of `SafetensorsSource` says what is missing."""
    found = [s for s in SOURCES if any((folder / name).is_file() for name in s.MARKERS)]
    if found == [SafetensorsSource, PickleSource] and not any(folder.glob("model*.safetensors")):
        return PickleSource  # The other's index was copied from the base model, with its config.
    return found[0] if found else SafetensorsSource


class Checkpoint:
    """Opening one checks that every weight file is present and complete.

    It reads no weights, except to tell whether a stored LM head is the embedding. A model that
    cannot generate text is refused, unless it is opened for `pooling`.
    """

    def __init__(self, folder: str | os.PathLike[str], *, pooling: bool = False) -> None:
        self.root = Path(folder)  # Where any sentence-transformers files are.
        self.folder = transformer_folder(self.root)
        self.config = self._stated_config = read_config(self.folder)
        check_kind(self.name, self.config, pooling=pooling)
        self.generation_config = self._read_generation_config()
        self.tensors = self._open_tensors()
        has, tied = self.tensors.has, self.config.get("tie_word_embeddings")
        # Such as "an embedding model". It still runs if its embedding can serve as its LM head.
        self.purpose = None if has("lm_head.weight") else other_purpose(self.config, self.root)
        self.lacks_head = bool(self.purpose and not tied and has("model.embed_tokens.weight"))
        # With no word on tying, the architecture's default decides.
        self._refuses_head = self.lacks_head and tied is False
        if not pooling:
            self.require_generation()
        elif self.lacks_head:  # A decoder's graph ends in a head, which calibration samples from.
            self.config = {**self.config, "tie_word_embeddings": True}
        # As in transformers, a head that differs from the embedding is used whatever config says.
        if tied in (True, None) and self.tensors.has_own_head():
            self.config = {**self.config, "tie_word_embeddings": False}

    @cached_property
    def name(self) -> str:
        """For messages: the folder, or what a derived folder was made from."""
        return display_name(self.root)

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.tensors.files)

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the configuration or the weights do, without reading them all."""
        return fingerprint(self._stated_config, self.tensors.files)

    @cached_property
    def content_fingerprint(self) -> str:
        """Unchanged by copying or downloading again, but may miss an edit to a few tensors."""
        return fingerprint(self._stated_config, self.tensors.files, with_mtimes=False)

    @property
    def can_generate(self) -> bool:
        """Whether it can generate text, as far as its config and its LM head show."""
        return not (is_encoder(self.config) or self._refuses_head)

    def require_generation(self) -> None:
        """Raise as opening it without `pooling` would."""
        check_kind(self.name, self.config)
        if self._refuses_head:
            raise no_head_error(self.name, self.config, str(self.purpose))

    def require_all(self, tensors: Iterable[Tensor]) -> None:
        """Raise unless each tensor is present, with its shape and a type that can be read."""
        for tensor in tensors:
            self.tensors.encoding(tensor)

    def tensor(self, name: str) -> "NDArray[Any]":
        """A copy of a whole tensor in its stored float type, or dequantized to float32."""
        return self.tensors.read(Tensor(name, self.tensors.shape(name)))

    def _open_tensors(self) -> TensorSource:
        if (parts := merged_parts(self.folder)) is None:
            return source_for(self.folder)(self.folder, self.config)
        base, adapter = Checkpoint(parts[0]), parts[1]
        described = describe_base(base.name, base.config, base.tensors)
        return MergedSource(self.folder, adapter, described, base.tensors)

    def _read_generation_config(self) -> dict[str, Any]:
        settings = read_generation_config(self.folder)
        for config in (self.config, text_config(self.config)):
            for key in _TOKEN_KEYS:
                if settings.get(key) is None and config.get(key) is not None:
                    settings[key] = config[key]
        return settings
