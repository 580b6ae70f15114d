from tests.server.conftest import serve, serve_fake, smol, stream  # noqa: F401
