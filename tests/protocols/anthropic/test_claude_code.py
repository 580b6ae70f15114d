"""Requests in the shapes that Claude Code is documented to send."""

import re

import anthropic
import pytest

from skipstone.protocols.anthropic.volatile import clean_system_text, clean_user_text
from skipstone.server.settings import ServerSettings
from tests.protocols.anthropic.client import GET_TIDE, assistant, create, text, tool_result
from tests.server.fakes import says
from tests.server.harness import submitted_to, user

CACHED = {"cache_control": {"type": "ephemeral"}}
CALL = '<tool_call>\n{"name": "get_tide", "arguments": {"port": "Hull"}}\n</tool_call>'
ZOD = {"$schema": "https://json-schema.org/draft/2020-12/schema", "additionalProperties": False}
LEFT = "<total_tokens>{} tokens left</total_tokens>".format


def request(turn, messages):
    """What changes with `turn` is what changes between Claude Code's requests."""
    billing = f"x-anthropic-billing-header: cc_version=2.1.{turn}; cc_entrypoint=cli; cch={turn}a;"
    return {
        "model": "fake",
        "max_tokens": 32000,
        "system": [
            text(billing),
            text("You are an agent.", **CACHED),
            text(f"Follow the rules.\n\n{LEFT(9000 - turn)}\n\nThe branch is main.", **CACHED),
        ],
        "messages": [*messages, {"role": "system", "content": [text(LEFT(turn), **CACHED)]}],
        "tools": [GET_TIDE | {"input_schema": GET_TIDE["input_schema"] | ZOD, **CACHED}],
        "metadata": {"user_id": f"session-{turn}"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "extra_query": {"beta": "true"},
        "betas": ["claude-code-20250219", "context-management-2025-06-27"],
    }


def test_each_turn_finds_the_one_before_it_in_the_prefix_cache(serve_fake):
    server = serve_fake(ServerSettings(api_keys=["key"]), script=says(CALL), max_model_len=4096)
    submitted, usages = submitted_to(server.model), []
    reminder = text("<system-reminder>\nToday is Friday.\n</system-reminder>")
    messages = user([reminder, text("When is high tide?", **CACHED)])
    messages.append({"role": "system", "content": "Plan first."})
    with anthropic.Anthropic(
        base_url=str(server.http.base_url),
        auth_token="key",
        timeout=120,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
    ) as client:
        for turn in range(3):
            with client.beta.messages.stream(**request(turn, messages)) as events:
                message = events.get_final_message()
            assert (message.stop_reason, getattr(message, "warnings", [])) == ("tool_use", [])
            result = tool_result(message.content[0].id, f"14:3{turn}\n\n{LEFT(turn)}")
            messages += [*assistant(message.content), *user([result])]
            usages.append(message.usage)

    prompts = [each.prompt for each in submitted]
    assert [u.input_tokens + u.cache_read_input_tokens for u in usages] == list(map(len, prompts))
    for earlier, usage in zip(prompts, usages[1:], strict=False):
        assert usage.cache_read_input_tokens >= len(earlier) // 32 * 32  # Every whole page.
    last = server.model.tokenizer.decode(prompts[-1])
    assert all(words in last for words in ("agent", "rules", "main", "Friday", "Plan", "14:31"))
    assert not re.search("billing|tokens left", last)


@pytest.mark.parametrize(
    ("clean", "given", "kept"),
    [
        (clean_system_text, "x-anthropic-billing-header: cch=1;\nBe brief.", "Be brief."),
        (clean_system_text, f"A.\n<system-reminder>\n{LEFT(5)}\n</system-reminder>\nB.", "A.\nB."),
        (clean_system_text, " Set x-anthropic-billing-header: to 0. ", None),
        (clean_user_text, f"Done.\n\n<system-reminder>{LEFT(5)}</system-reminder>\n", "Done."),
        (clean_user_text, f"line = '{LEFT(5)}'\n", None),
        (clean_user_text, "x-anthropic-billing-header: what is this?", None),
    ],
)
def test_only_the_volatile_text_is_removed(clean, given, kept):
    assert clean(given) == (given if kept is None else kept)


@pytest.mark.parametrize(("length", "counts"), [(600, ("601", "512")), (511, ("512", "511"))])
def test_an_overflow_has_the_words_that_start_a_compaction(serve_fake, stream, length, counts):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(serve_fake(), stream, user("x" * length))
    message = caught.value.body["error"]["message"]
    assert re.match(r"prompt is too long: (\d+) tokens > (\d+) maximum", message).groups() == counts
