"""The examples of docs/rag.md, with the real clients, against the server that the page starts."""

import sys
from pathlib import Path

import pytest

from tests.docs.pages import ROOT, blocks, commands
from tests.peers.programs import run_program

PAGE = (ROOT / "docs/rag.md").read_text()
NAMES, LANGCHAIN, LLAMAINDEX = (block.code for block in blocks(PAGE, "py"))
[MODELS] = (words[2:] for words in commands(PAGE) if words[:2] == ["skipstone", "serve"])
PACKAGES = [name for words in commands(PAGE) if words[0] == "pip" for name in words[2:]]
OTHER_CLIENTS = ("langchain-ollama==1.2.0", "llama-index-postprocessor-tei-rerank==0.6.0")
CHECKS = Path(__file__).with_name("rag_programs.py").read_text()
BEST_NOTE = "The first ferry of the day leaves the harbour at 7:15."


def check_examples(python, url, chat_model, *more_checks):
    """One process runs both, since their imports are slow."""
    names = NAMES.replace("http://127.0.0.1:8000", url).replace(MODELS[0], chat_model)
    parts = [names, CHECKS, LANGCHAIN, "langchain()", "print('=====')", LLAMAINDEX, "llamaindex()"]
    env = {"no_proxy": "*", "LANGSMITH_TRACING": "false"}
    first, second = run_program(python, "-c", "\n".join([*parts, *more_checks]), env=env).split(
        "=====\n"
    )
    for printed in (first, second):
        note, answer = printed.split("\n", 1)
        assert (note, "7:15" in answer) == (BEST_NOTE, True), printed


def test_both_frameworks_index_retrieve_rerank_and_answer(launch, smol_135m):
    check_examples(sys.executable, launch(smol_135m, *MODELS[1:]), str(smol_135m))


@pytest.mark.slow
def test_the_page_works_as_it_is_written(peer_env, launch):
    python = peer_env("rag", *PACKAGES, *OTHER_CLIENTS) / "python"
    check_examples(python, launch(*MODELS), MODELS[0], "other_clients()")
