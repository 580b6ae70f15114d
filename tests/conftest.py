import logging
import random
from functools import cache
from types import SimpleNamespace

import pytest

from skipstone.checkpoint.hub import resolve_model
from tests.models.catalog import FAMILIES, write_family
from tests.tiny import write_tiny_model
from tests.tiny_vision import write_vision_model

pytest_plugins = [
    "tests.checkpoint.mock_hub",
    "tests.checkpoint.stores",
    "tests.cli.fixtures",
    "tests.client.fixtures",
    "tests.server.fixtures",
]


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Packed weights go to a folder of this run's own, in subprocesses too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SKIPSTONE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _log_level():
    """A command that runs in this process sets the level, which must not reach the next test."""
    yield
    logging.getLogger("skipstone").setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def _repeatable_seeds(monkeypatch):
    """Requests without a seed still differ from each other, but in the same way on every run."""
    series = SimpleNamespace(randbits=random.Random(0).getrandbits)
    monkeypatch.setattr("skipstone.engine.params.secrets", series)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of the default tiny model. Tests share it, so copy it before changing it."""
    return write_tiny_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def family_model(tmp_path_factory):
    """Gives the folder of a family's tiny model, by its name in FAMILIES. Tests share it too."""
    return cache(lambda name: write_family(FAMILIES[name], tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """The same for a model that reads images, by its name in VISION_FAMILIES."""
    return cache(lambda name: write_vision_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smol_135m():
    """The folder of SmolLM2-135M-Instruct, downloaded if the cache lacks it."""
    return resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
