import pytest
from transformers import AutoTokenizer

from tests.server.harness import CHAT, user

TEXT = "Rain fell <|im_end|> on the 🦊."


@pytest.fixture(scope="module")
def reference(smol_135m):
    return AutoTokenizer.from_pretrained(smol_135m)


def test_text_gives_transformers_ids_and_comes_back(smol, reference):
    reply = smol.http.post("/tokenize", json={"prompt": TEXT, "return_token_strs": True}).json()
    assert reply["tokens"] == reference.encode(TEXT)
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 8192)
    assert reply["token_strs"][:2] == ["Rain", " fell"]
    assert smol.http.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {
        "prompt": TEXT
    }


def test_messages_give_the_ids_that_a_chat_would_read(smol):
    tool = {"type": "function", "function": {"name": "get_tide"}}
    body = {"messages": user(TEXT), "tools": [tool]}
    chat = smol.http.post(CHAT, json=body | {"max_tokens": 1, "return_token_ids": True}).json()
    assert smol.http.post("/tokenize", json=body).json()["tokens"] == chat["prompt_token_ids"]


def test_a_text_may_be_empty_or_longer_than_the_context(smol):
    for count in (0, 9000):
        reply = smol.http.post("/tokenize", json={"prompt": " apple" * count})
        assert reply.json()["count"] == count


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": user("a")}, "prompt"),
        ("/detokenize", {}, "tokens"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
)
def test_a_bad_request_names_its_field(smol, path, body, param):
    assert smol.refusal(path, body)["param"] == param


def test_the_tokenizers_facts_are_transformers(smol, reference):
    info = smol.http.get("/tokenizer_info").json()
    for name in ("eos_token", "bos_token", "pad_token", "chat_template"):
        assert info[name] == getattr(reference, name)
    assert info["tokenizer_class"] == "GPT2Tokenizer"
