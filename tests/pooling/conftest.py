from contextlib import ExitStack

import pytest

from skipstone import LLM
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import PROMPTS, write_embedder


@pytest.fixture
def load():
    """Gives an `LLM` with float weights, which is closed after the test."""
    usual = {"threads": 1, "quantization": "none", "progress": False}
    with ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(LLM(model, **usual | options))


@pytest.fixture(scope="session")
def embedder_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    return write_embedder(folder, transformer={"max_seq_length": 100}, model=PROMPTS)


@pytest.fixture(scope="session")
def reranker_folder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("reranker"), labels=1)
