"""GPT-2, tiny and real, served over HTTP, beside transformers' `generate`."""

import json

import jsonschema
import llguidance
import llguidance.hf
import pytest
import torch
from transformers import AutoTokenizer

from skipstone.checkpoint.hub import resolve_model
from skipstone.loaded import load_model
from tests.backends.torch.zoo import reference
from tests.server.harness import CHAT, serving, user

NAME = "openai-community/gpt2"
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "capital": {"type": "boolean"},
        "founded": {"type": "integer", "minimum": 0, "maximum": 2030},
    },
    "required": ["city", "capital", "founded"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["tiny", pytest.param("real", marks=pytest.mark.slow)])
def folder(request, zoo):
    return zoo("gpt2") if request.param == "tiny" else resolve_model(NAME)


@pytest.fixture(scope="module")
def server(folder):
    with serving(load_model(folder, threads=1, kv_cache_tokens=1024)) as server:
        yield server


@pytest.fixture(scope="module")
def generate(folder):
    network = reference(folder)

    def run(prompt, count, *processors):
        ids = torch.tensor([prompt])
        out = network.generate(
            ids, max_new_tokens=count, do_sample=False, logits_processor=list(processors)
        )
        return out[0, len(prompt) :].tolist()

    return run


def test_greedy_output_equals_transformers(server, generate):
    texts = ["The capital of France is", "Once upon a time, in a harbour town,", "1, 2, 3, 4,"]
    answers = server.ask_all(texts, temperature=0, max_tokens=20, return_token_ids=True)
    wanted = [generate(server.model.tokenizer.encode(text), 20) for text in texts]
    assert [answer.token_ids for answer in answers] == wanted


def test_greedy_output_under_a_schema_equals_transformers(server, generate, folder):
    ends = list(server.model.defaults.eos_token_ids)
    width = server.model.vocab_size
    tokens = llguidance.hf.from_tokenizer(AutoTokenizer.from_pretrained(folder), width, ends[0])
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, overrides=spacing)
    matcher = llguidance.LLMatcher(tokens, grammar)
    prompt = server.model.tokenizer.encode("Paris, as JSON:\n")

    def masked(ids, scores):
        if ids.shape[1] > len(prompt):
            assert matcher.consume_token(int(ids[0, -1]))
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
        return scores.masked_fill(allowed == 0, -torch.inf)

    wanted = generate(prompt, 90, masked)
    asked = {"temperature": 0, "max_tokens": 90, "guided_json": SCHEMA, "return_token_ids": True}
    plain, fast = (server.ask(prompt, **asked, fast_forward=on) for on in (False, True))
    assert plain.text == server.model.tokenizer.decode(wanted, skip_special_tokens=True)
    assert fast.token_ids == plain.token_ids
    jsonschema.validate(json.loads(fast.text), SCHEMA)


def test_chat_says_that_it_has_no_template(server):
    assert "no chat template" in server.refusal(CHAT, {"messages": user("Hi")})["message"]
