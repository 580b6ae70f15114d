"""A message's field that a protocol does not read is named, so no text is lost silently."""

import pytest

from tests.server.harness import user

ROUTES = {
    "/v1/messages": ("messages", {"max_tokens": 1}),
    "/v1/responses": ("input", {"max_output_tokens": 1}),
    "/api/chat": ("messages", {"stream": False, "options": {"num_predict": 1}}),
}


@pytest.mark.parametrize("path", ROUTES)
def test_another_protocol_s_field_in_a_message_is_named(serve_fake, path):
    server, (field, rest) = serve_fake(), ROUTES[path]

    def warnings(**fields):
        messages = [*user("a"), {"role": "assistant", "content": "b", **fields}, *user("c")]
        reply = server.http.post(path, json={field: messages, **rest})
        assert reply.status_code == 200, reply.text
        return reply.json().get("warnings", [])

    assert warnings(reasoning_content="", parts=None) == []
    (warning,) = warnings(reasoning_content="Hm.", parts=[{"text": "d"}])
    assert "`reasoning_content`, `parts`" in warning


def test_ollama_s_images_in_a_chat_message_are_named(serve_fake):
    messages = [{"role": "user", "content": "a", "images": ["AAAA"]}]
    (warning,) = serve_fake().create(messages=messages, max_tokens=1).warnings
    assert "`images`" in warning
