import pytest

from skipstone.compat.vllm import LLM, AsyncEngineArgs, AsyncLLMEngine, EngineArgs, LLMEngine
from skipstone.loaded import LoadedModel
from tests.fake_backend import FakeBackend, byte_tokenizer


@pytest.fixture(scope="session")
def vllm_llm(tiny_model):
    """The tiny model at its own precision, so that transformers can be its reference."""
    llm = LLM(tiny_model, dtype="float32", kv_cache_memory_bytes=4 << 20)
    yield llm
    llm.llm_engine.shutdown()


@pytest.fixture
def fake_vllm(monkeypatch):
    """`fake_vllm(asynchronous=False, **backend_options)` gives an engine and its fake back end."""
    built = []

    def build(asynchronous=False, **options):
        backend = FakeBackend(**options)
        model = LoadedModel("fake", backend, byte_tokenizer())
        built.append((backend, model))
        monkeypatch.setattr("skipstone.compat.vllm._base.load", lambda _: model)
        if asynchronous:
            return AsyncLLMEngine.from_engine_args(AsyncEngineArgs("fake")), backend
        return LLMEngine.from_engine_args(EngineArgs("fake")), backend

    yield build
    for backend, model in built:
        backend.release()
        model.close()
