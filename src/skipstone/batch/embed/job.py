"""Everything that decides a file's vectors. A run resumes only an identical job."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from skipstone.batch.job import Job
from skipstone.pooling.requests import EmbedRequest, Truncation

# Raise it when a key of the output or of the journal is removed or changes its meaning.
FORMAT_VERSION = 1
VERSION_KEY = "skipstone_embed_version"


@dataclass(frozen=True, kw_only=True)
class EmbedJob(Job):
    """Each field is the flag of the same name."""

    VERSION: ClassVar = {VERSION_KEY: FORMAT_VERSION}

    field: str | None
    id_field: str | None
    prompt: str | None
    prompt_name: str | None
    dimensions: int | None
    normalize: bool | None
    truncate: bool
    skip_bad_rows: bool

    def request(self, texts: Sequence[str]) -> EmbedRequest:
        return EmbedRequest(
            texts=texts,
            prompt=self.prompt,
            prompt_name=self.prompt_name,
            dimensions=self.dimensions,
            normalize=self.normalize,
            truncation=Truncation() if self.truncate else None,
        )
