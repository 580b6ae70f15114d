import pytest
import torch

from tests.train.runs import run, write_prompts

_THREADS = torch.get_num_threads()


@pytest.fixture(autouse=True, scope="module")
def _restore_torch_threads():
    yield
    torch.set_num_threads(_THREADS)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    return write_prompts(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", 60)


@pytest.fixture(scope="session")
def trained(tiny_model, prompts, tmp_path_factory):
    """The folder of a finished run, which tests only read."""
    out = tmp_path_factory.mktemp("trained") / "drafter"
    run(tiny_model, out, prompts, epochs=4)
    return out
