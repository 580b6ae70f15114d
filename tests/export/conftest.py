from tests.client.conftest import scripted, waits  # noqa: F401
from tests.server.conftest import serve, serve_fake  # noqa: F401
