import pytest

from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import MEAN, write_embedder


@pytest.fixture(scope="session")
def tiny_embedder(tmp_path_factory):
    """Its vectors are not normalized, and it takes 160 tokens."""
    return write_embedder(tmp_path_factory.mktemp("embedder"), MEAN)


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("reranker"), labels=1)
