from contextlib import ExitStack

import pytest

from skipstone.loaded import load_model
from tests.server.fakes import fake_model
from tests.server.harness import serving


@pytest.fixture(scope="session")
def smol(smol_135m):
    """One server on SmolLM2-135M, shared by all the tests."""
    with serving(load_model(smol_135m)) as server:
        yield server


@pytest.fixture
def serve():
    """Starts a server of the test's own on a model."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(serving(*args, **options))


@pytest.fixture
def serve_fake(serve):
    """Starts a server on a fake back end, which it has as `.backend`."""
    backends = []

    def start(settings=None, **options):
        model, backend = fake_model(**options)
        backends.append(backend)
        server = serve(model, settings)
        server.backend = backend
        return server

    yield start
    for backend in backends:
        backend.release()


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
