"""Listing, describing, loading and unloading models, through the `ollama` package."""

from datetime import UTC, datetime, timedelta

import msgspec
import ollama
import pytest

from skipstone.server.routes.ollama import ROUTES
from tests.protocols.ollama.client import client_of
from tests.protocols.ollama.test_chat import FIM
from tests.protocols.openai.test_tools import THINKER
from tests.server.fakes import fake_model, fake_pooler, with_specials
from tests.server.harness import user, wait_until
from tests.server.test_pool import shelf  # noqa: F401


def test_a_listed_name_can_be_sent_back(serve_fake):
    with client_of(serve_fake()) as client:
        (listed,), (running,) = client.list().models, client.ps().models
        assert listed.name == listed.model == running.name == "fake:latest"
        assert running.context_length == 512
        assert running.expires_at > datetime.now(UTC) + timedelta(days=365)
        assert client.generate(listed.model, "Hi", options={"num_predict": 1}).model == listed.model


@pytest.mark.slow
def test_the_version_is_dotted_integers_that_clients_accept(serve_fake):
    version = serve_fake().http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "capabilities"),
    [
        ({}, ["completion", "tools"]),
        ({"template": THINKER}, ["completion", "tools", "thinking"]),
        ({"template": None, "tokenizer": with_specials(*FIM)}, ["completion", "insert"]),
    ],
)
def test_show_gives_the_capabilities_and_the_context(serve_fake, options, capabilities):
    server = serve_fake(**options)
    with client_of(server) as client:
        shown = client.show("fake")
        with pytest.raises(ollama.ResponseError, match="404"):
            client.show("other")
    assert shown.capabilities == capabilities
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 512
    # Continue sends `name`, and reads these two fields.
    reply = server.http.post("/api/show", json={"name": "fake"}).json()
    assert reply["parameters"] == "num_ctx 512"
    assert (".Suffix" in reply["template"]) == ("insert" in capabilities)


def test_models_load_and_unload_only_when_asked(shelf):  # noqa: F811
    with client_of(shelf.serve(idle_timeout_s=1000)) as client:

        def running():
            return [model.name for model in client.ps().models]

        assert [model.model for model in client.list().models] == ["o/a:latest", "o/b:latest"]
        assert all("num_ctx" in client.show(name).parameters for name in ("o/a", "o/b"))
        assert client.generate("o/a", keep_alive=0).done_reason == "unload"
        assert (shelf.loads, running()) == ([], [])

        assert client.generate("o/a").done_reason == "load"
        assert [line.done_reason for line in client.chat("o/b", stream=True)] == ["load"]
        left = client.ps().models[0].expires_at - datetime.now(UTC)
        assert timedelta(seconds=600) < left <= timedelta(seconds=1000)

        assert client.chat("o/a", keep_alive="0s").done_reason == "unload"
        assert client.chat("o/b", user("Hi"), keep_alive="0.5h").message.content == "b"
        assert running() == ["o/b:latest"]
        assert client.chat("o/b", user("Hi"), keep_alive=0).message.content == "b"
        wait_until(lambda: not running())


@pytest.mark.slow
def test_each_reply_has_the_fields_that_its_route_describes(serve):
    server = serve(fake_model()[0], others=[fake_pooler("embedder")[0]])
    for route in ROUTES:
        body = route.body and route.body.EXAMPLE
        reply = server.http.request(route.method, route.path, json=body).json()
        assert msgspec.convert(reply, route.reply) == reply
