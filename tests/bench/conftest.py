from tests.client.conftest import scripted  # noqa: F401
from tests.server.conftest import serve, serve_fake  # noqa: F401
