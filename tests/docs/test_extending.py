"""The pages for contributors name files that exist, and their example protocol works."""

import re

import pytest

from skipstone.server import app
from tests.docs.pages import PAGES, ROOT, blocks
from tests.server.fakes import says


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_a_page_names_exist(page):
    folders = (ROOT, ROOT / "src/skipstone", ROOT / "csrc")
    for name in re.findall(r"`((?:\w+/)+\w+\.(?:py|pyi|h|cpp))`", page.read_text()):
        elsewhere = name.startswith(("vllm/", "scripts/")) or "NAME" in name
        assert elsewhere or any((folder / name).is_file() for folder in folders), name


def test_the_example_protocol_answers_whole_and_streamed(serve_fake, monkeypatch):
    (example,), names = blocks((ROOT / "docs/extending.md").read_text(), "python"), {}
    exec(example.code, names)
    monkeypatch.setattr(app, "ROUTES", names["ROUTES"])
    http = serve_fake(script=says("Ok")).http
    assert http.post("/ask", json={"question": "Hi"}).json() == {"answer": "Ok"}
    streamed = http.post("/ask", json={"question": "Hi", "stream": True})
    assert streamed.text == 'data: {"text":"O"}\n\ndata: {"text":"k"}\n\n'
