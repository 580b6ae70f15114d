from functools import cache

import pytest
import torch

from tests.backends.torch.zoo import write_model


@pytest.fixture(autouse=True)
def _torch_threads():
    """The back end sets them for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def zoo(tiny_model, tmp_path_factory):
    """Gives the folder of a tiny model of that type. Tests share it."""
    return cache(lambda kind: write_model(tmp_path_factory.mktemp(kind), kind, tiny_model))
