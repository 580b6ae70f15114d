"""All that a store needs to keep its prefix cache on disk as well."""

from skipstone.cache.disk.folder import PrefixFolder
from skipstone.cache.disk.format import HEADER_BYTES
from skipstone.cache.disk.memory import CacheMemory, size_of
from skipstone.cache.disk.reader import PrefixReader
from skipstone.cache.disk.writer import PrefixWriter
from skipstone.errors import ConfigError


class DiskTier:
    def __init__(
        self, folder: PrefixFolder, memory: CacheMemory, model_digest: str, page_size: int
    ) -> None:
        """`model_digest` stands for everything but the tokens that decides a page's bytes."""
        files = [views for views in (memory.page(0), memory.snapshot(0)) if views]
        least_bytes = sum(HEADER_BYTES + size_of(views) for views in files)
        if folder.stats.limit_bytes < least_bytes:
            raise ConfigError(
                f"`prefix_cache_dir_size` is {folder.stats.limit_bytes:,} bytes, but this model's "
                f"shortest prefix takes {least_bytes:,}. Give a size such as 20GB."
            )
        self.stats = folder.stats
        self.reader = PrefixReader(folder, memory, model_digest, page_size)
        self.writer = PrefixWriter(folder, memory, model_digest)

    def close(self) -> None:
        """Write what is queued, and end the threads."""
        self.reader.close()
        self.writer.close()
