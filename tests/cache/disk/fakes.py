"""The fake back end with a prefix cache on disk, and ways to watch and hold up the disk."""

import random
import threading
from contextlib import closing, contextmanager

import numpy as np

from skipstone.cache.disk.folder import SUBFOLDER, PrefixFolder
from skipstone.cache.disk.format import HEADER_BYTES
from skipstone.cache.disk.tier import DiskTier
from tests.engine.driver import Driver, alone, answer
from tests.fake_backend import FakeBackend

PAGE = 4
FILE_BYTES = HEADER_BYTES + 4 * PAGE


class DiskDriver(Driver):
    """Its plan may be empty while a prefix is being restored."""

    def step(self, count=1):
        for _ in range(count):
            self._sort(self.engine.run(self.engine.plan()))

    @property
    def disk(self):
        return self.backend.state.disk

    def cached(self, prompt, **options):
        """Answer as an engine with no cache would, and give the tokens that were not computed."""
        options = {"max_tokens": 2, "logprobs": 1, **options}
        result = self.run(prompt, **options)
        assert answer(result) == alone(prompt, **options)
        return result.usage.cached_tokens


class DiskBackend(FakeBackend):
    def __init__(self, path, limit_bytes=10**9, model="model", **options):
        super().__init__(page_size=PAGE, **options)
        self.state.keep_on_disk(DiskTier(PrefixFolder(path, limit_bytes), self, model, PAGE))

    def page(self, page):
        return [self._kv[page].view(np.uint8)]

    def snapshot(self, slot):
        return []

    def on_page_restored(self, page):
        pass

    def close(self):
        self.state.disk.close()


@contextmanager
def started(path, **options):
    with closing(DiskBackend(path, **options)) as backend:
        yield DiskDriver(backend)


def cached_after_start(path, tokens, cache_salt=None, **options):
    with started(path, **options) as driver:
        return driver.cached(tokens, cache_salt=cache_salt)


def prompt(seed, pages):
    """So many full pages, and a token more."""
    return list(random.Random(seed).randbytes(pages * PAGE + 1))


def files(path, suffix="page"):
    """By depth."""
    found = (path / SUBFOLDER).glob(f"*.{suffix}")
    return sorted(found, key=lambda file: int(file.stem.partition("-")[2]))


class Gate:
    """Holds up each call of a method of `PrefixFolder` after the first `passes`, until `open`."""

    def __init__(self, monkeypatch, method, passes=0):
        self.reached, self._opened, self.calls = threading.Event(), threading.Event(), 0
        original = getattr(PrefixFolder, method)

        def gated(*arguments):
            self.calls += 1
            if self.calls > passes:
                self.reached.set()
                assert self._opened.wait(30)
            return original(*arguments)

        monkeypatch.setattr(PrefixFolder, method, gated)

    def open(self):
        self._opened.set()
