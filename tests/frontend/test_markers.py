"""What the engine does with a reply's markers: showing them, and closing reasoning."""

import pytest

from skipstone.chat.settings import ChatSettings
from tests.protocols.openai.test_tools import ROOMY, THINKER, TOOLS, calls_of, complete
from tests.server.fakes import says, with_specials
from tests.server.harness import user


def test_a_marker_that_is_a_special_token_reaches_the_parser(serve_fake, stream):
    tokenizer = with_specials("[TOOL_CALLS]", "[ARGS]", "[PAD]")
    script = tokenizer.encode("[PAD][TOOL_CALLS]get_time[ARGS]{}<|end|>")
    server = serve_fake(tokenizer=tokenizer, script=script, template="{{ messages }}", **ROOMY)
    server.model.chat.configure(ChatSettings(tool_call_parser="mistral"))
    (choice,) = complete(server, stream, tools=TOOLS).choices
    assert (calls_of(choice), choice.message.content or "") == ([("get_time", "{}")], "")
    assert len(choice.message.tool_calls[0].id) == 9


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_a_budget_ends_the_reasoning_and_the_answer_follows(serve_fake, stream, budget):
    def ramble(history):
        _, closed, answer = bytes(history).partition(b"</think>")
        if closed:
            return says("Yes.")[len(answer)]
        return None if b"<" in bytes(history).partition(b"<think>")[2] else ord("m")

    server = serve_fake(template=THINKER, script=ramble)
    reply = complete(server, stream, thinking_token_budget=budget, max_tokens=50)
    message = reply.choices[0].message
    assert (getattr(message, "reasoning", ""), message.content) == ("m" * budget, "Yes.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == budget


def test_a_budget_closes_reasoning_whose_marker_is_several_tokens(smol):
    begun = {"role": "assistant", "content": "<think>\nFirst, the moon"}
    fields = {"continue_final_message": True, "temperature": 0, "return_token_ids": True}
    messages = [*user("Why are there tides?"), begun]
    reply = complete(smol, False, messages, thinking_token_budget=4, max_tokens=12, **fields)
    ids, message = reply.choices[0].token_ids, reply.choices[0].message
    assert smol.model.tokenizer.decode(ids[4:]).startswith("</think>")
    assert message.reasoning == smol.model.tokenizer.decode(ids[:4]).strip()
    assert "think" not in message.content
    assert reply.usage.completion_tokens_details.reasoning_tokens == 4
