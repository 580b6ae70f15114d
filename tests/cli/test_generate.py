import io
import os
import re
import subprocess
import sys

import pytest

from skipstone import LLM
from tests.server.fakes import says


def test_the_text_is_that_of_the_python_api(cli, tiny_model):
    sampling = {"max_tokens": 12, "temperature": 1.5, "seed": 4, "top_k": 50, "top_p": 0.9}
    sampling |= {"min_p": 0.01, "repetition_penalty": 1.3}
    with LLM(tiny_model, progress=False) as llm:
        expected = llm.generate("An apple", **sampling).text
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    status, out, err = cli("generate", tiny_model, "--prompt", "An apple", *flags)
    assert (status, out) == (0, expected + "\n")
    assert re.search(r"\d+ tokens, [\d.]+ tokens/s", err)


def test_stdin_can_be_a_users_message(cli, use_fake):
    model = use_fake(script=says("one. two"))
    stdin = "Grüße\r\n".encode("utf-8-sig")
    _, out, _ = cli(
        "generate", "--prompt", "-", "--chat", "--stop", "x", "--stop", ".", stdin=stdin
    )
    assert (model.prompts, out) == (["Grüße\r\n|"], "one\n")
    assert not model.alive


@pytest.mark.parametrize(
    ("flags", "note"), [(["--max-tokens", 2], "cut at --max-tokens"), ([], "the context is full")]
)
def test_a_cut_reply_says_why(cli, use_fake, flags, note):
    use_fake(max_model_len=32)
    assert note in cli("generate", "--prompt", "a", *flags)[2]


@pytest.mark.parametrize(
    ("flags", "stdin", "words"),
    [
        (["--prompt", ""], b"", "no tokens"),
        (["--prompt", "-"], b"ab\xff", "not UTF-8, at byte 2"),
        (["--prompt", "a" * 600], b"", "600"),
        (["--prompt", "a", "--temperature", "nan"], b"", "temperature"),
    ],
)
def test_bad_input_is_one_line(cli, use_fake, flags, stdin, words):
    use_fake()
    status, out, err = cli("generate", *flags, stdin=stdin)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert words in err


@pytest.mark.parametrize(("terminal", "shown"), [(True, "\\x1b[2J\n"), (False, "\x1b[2J\n")])
def test_a_pipe_gets_the_exact_text_but_a_terminal_no_escapes(cli, use_fake, terminal, shown):
    use_fake(script=says("\x1b[2J"))
    assert cli("generate", "--prompt", "a", terminal=terminal)[1] == shown


def test_a_character_that_the_locale_lacks_is_spelt_out(cli, use_fake, monkeypatch):
    use_fake(script=says("é語"))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "latin-1"))
    assert cli("generate", "--prompt", "a")[0] == 0
    assert written.getvalue() == b"\xe9\\u8a9e\n"


def test_a_reader_that_has_left_ends_the_command_quietly(tiny_model):
    reader, writer = os.pipe()
    os.close(reader)
    argv = [sys.executable, "-m", "skipstone", "generate", tiny_model, "--prompt", "a"]
    result = subprocess.run(argv, stdout=writer, stderr=subprocess.PIPE, text=True, check=False)
    os.close(writer)
    assert result.returncode == 141
    assert "Error" not in result.stderr
