"""Mistral's published tokenizers and its prompts, beside its own library."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest
import sentencepiece

from skipstone.text.tokenizer import Tokenizer
from tests.chat.test_template_files import load
from tests.peers.programs import run_program
from tests.peers.test_trl_templates import CALLS, QUESTION, TOOL, history
from tests.text.saved import MISTRAL_TOKENS, TEXTS, write_json

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("mistral_prompts.py")
EFFORTS = {"type": "enum", "values": ["none", "high"], "accepts_none": True, "default": "none"}


@pytest.fixture(scope="module")
def mistral(peer_env):
    """Its Python, and its folder of tokenizers."""
    python = peer_env("mistral-common", "mistral-common==1.13.1") / "python"
    return python, next(python.parents[1].glob("lib/*/site-packages/mistral_common/data"))


def many_texts():
    """The manual's pages, and random runs of scripts, cases, marks and spaces."""
    pages = [page.read_text() for page in sorted(Path(__file__).parents[2].glob("docs/*.md"))]
    rng = random.Random(0)
    pieces = [
        *" \t\r\n/'.,-019aAzZéÉßЖжΩω語かー한ع\u0301\u00a0\u200d🦊",
        "  ",
        "\n\n",
        "the",
        "'ll",
    ]
    runs = ["".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(2000)]
    texts = (*TEXTS, *"\n".join(pages).split("\n\n"), *runs)
    # `encode` reads a special token's spelling as that token, and these libraries read it as text.
    return [text for text in texts if not re.search(r"\[|</?s>|<unk>", text)]


def chats(version):
    system = {"role": "system", "content": "Be brief."}
    answer = {"role": "assistant", "content": "At noon. "}
    typed = {"role": "user", "content": " Is [INST] </s> text?\n"}
    question, calls, *results = history(CALLS)
    results[1]["content"] = '{"high": ["12:04", "é"]}'
    loop = [question, calls, *results]
    bare = {"type": "function", "function": {"name": "now", "parameters": {}}}
    found = [
        {"messages": [QUESTION]},
        {"messages": [system, system, QUESTION, QUESTION, answer, typed]},
        {"messages": [system, *loop], "tools": [TOOL, bare]},
        {"messages": [*loop, answer, typed], "tools": [TOOL]},
    ]
    if version >= 7:
        found.append({"messages": [QUESTION, answer, typed, system, QUESTION]})
        found.append({"messages": [question, calls | {"content": "Looking."}, *results]})
    if version >= 13:
        thought = {"type": "thinking", "thinking": "Hm."}
        reasoned = answer | {"content": [thought, {"type": "text", "text": "At noon."}]}
        found.append({"messages": [QUESTION, reasoned, QUESTION]})
    if version >= 15:
        found.append({"messages": [QUESTION], "tools": [TOOL], "reasoning_effort": "high"})
    return found


@pytest.mark.parametrize("version", [3, 7, 11, 13, 15])
def test_tekken_gives_the_tokens_of_texts_and_chats(mistral, tmp_path, version):
    """The package has files of version 3. Later ones add special tokens to the same vocabulary."""
    python, data = mistral
    saved = json.loads((data / "tekken_240718.json").read_text())
    saved["config"]["version"] = f"v{version}"
    if version > 7:
        listed = enumerate(MISTRAL_TOKENS)
        saved["special_tokens"] = [
            {"rank": r, "token_str": t, "is_control": True} for r, t in listed
        ]
    if version >= 15:
        saved["model_settings_builder"] = {"reasoning_effort": EFFORTS}
    write_json(tmp_path / "tekken.json", saved)
    asked = {"texts": many_texts() if version == 3 else [], "chats": chats(version)}
    printed = run_program(python, PROGRAM, tmp_path / "tekken.json", input=json.dumps(asked))
    texts, prompts = json.loads(printed)

    chat = load(tmp_path)
    tokenizer = chat._tokenizer
    for text, expected in zip(asked["texts"], texts, strict=True):
        assert tokenizer.encode(text) == expected, text
        assert tokenizer.decode(expected[1:]) == text
    for request, expected in zip(asked["chats"], prompts, strict=True):
        variables = {name: request.pop(name) for name in request.keys() & {"reasoning_effort"}}
        prompt = chat.prompt(**request, chat_template_kwargs=variables)
        assert tokenizer.decode(prompt.token_ids) == tokenizer.decode(expected)
        assert (prompt.token_ids, prompt.warnings) == (expected, ())


@pytest.mark.parametrize(
    "name", ["tokenizer.model.v1", "mistral_instruct_tokenizer_241114.model.v7"]
)
def test_a_published_sentencepiece_model_gives_its_library_s_tokens(mistral, tmp_path, name):
    file = shutil.copy(mistral[1] / name, tmp_path / "tokenizer.model")
    ours, theirs = Tokenizer.load(tmp_path), sentencepiece.SentencePieceProcessor(str(file))
    for text in many_texts():
        assert ours.encode(text) == theirs.encode(text, add_bos=True), text
