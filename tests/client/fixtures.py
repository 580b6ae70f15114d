import asyncio
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from skipstone.client import AsyncOpenAIClient, OpenAIClient, retries
from tests.client.scripted import ScriptedServer


@pytest.fixture
def scripted():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The pauses between attempts, noted instead of taken."""
    noted = []

    async def asleep(seconds):
        noted.append(seconds)

    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=noted.append))
    monkeypatch.setattr(retries, "asyncio", SimpleNamespace(sleep=asleep))
    return noted


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Either client, behind the sync one's face."""

    @contextmanager
    def driven(*args, **kwargs):
        client = AsyncOpenAIClient(*args, **kwargs)
        with asyncio.Runner() as runner:
            try:
                yield SimpleNamespace(
                    complete=lambda *a, **k: runner.run(client.complete(*a, **k)),
                    models=lambda: runner.run(client.models()),
                )
            finally:
                runner.run(client.close())

    return OpenAIClient if request.param == "sync" else driven
