import re
import unicodedata

from skipstone.cli import printing
from skipstone.cli.terminal import printable
from tests.protocols.openai.test_tools import THINKER
from tests.server.fakes import says


def typed(*lines):
    return "".join(f"{line}\n" for line in lines).encode()


def test_each_message_is_sent_with_the_history_and_timed(cli, use_fake):
    model = use_fake(script=says("ok"))
    status, out, err = cli("chat", "--system", "S", stdin=typed("a", "", "b", "/clear", "/usr"))
    assert (status, out) == (0, "ok\n" * 3)
    assert model.prompts == ["S|a|", "S|a|ok|b|", "S|/usr|"]
    assert len(re.findall(r"\[3 tokens, [\d.]+ tokens/s", err)) == 3


def test_an_overlong_conversation_loses_neither_the_history_nor_the_message(cli, use_fake):
    model = use_fake(script=says("ok"), max_model_len=32)
    first, long = "a" * 10, "c" * 15
    status, _, err = cli("chat", stdin=typed(first, "b", long, "", "/trim", "", ""))
    assert status == 0
    assert err.count("has 35 tokens") == 2
    assert "/trim" in err
    assert model.prompts == [f"{first}|", f"{first}|ok|b|", f"b|ok|{long}|"]


def test_a_refused_message_stays_out_of_the_history(cli, use_fake):
    template = (
        "{% for m in messages %}{{ m.content.strip('!') or raise_exception('no') }}{% endfor %}"
    )
    model = use_fake(script=says("ok"), template=template)
    assert "refused these messages: no" in cli("chat", stdin=typed("a", "!", "b"))[2]
    assert model.prompts == ["a", "aokb"]


def test_ctrl_c_stops_the_reply_and_keeps_what_was_said(cli, use_fake, monkeypatch):
    model = use_fake(script=says("abc"))
    lines = ["one", KeyboardInterrupt, "two", EOFError]

    def type_line(prompt):
        if isinstance(line := lines.pop(0), str):
            return line
        raise line

    def interrupt_the_first_reply(text):
        if text == "b" and len(model.prompts) == 1:
            raise KeyboardInterrupt
        return text

    monkeypatch.setattr("builtins.input", type_line)
    monkeypatch.setattr(printing, "printable", interrupt_the_first_reply)
    status, _, err = cli("chat", terminal=True)
    assert (status, model.prompts) == (0, ["one|", "one|ab|two|"])
    assert err.count("[stopped]") == 1


def test_reasoning_goes_to_stderr_and_returns_to_the_template_apart(cli, use_fake):
    model = use_fake(script=says("Hm\x1b.</think>\n\nok"), template=THINKER)
    _, out, err = cli("chat", stdin=typed("a", "b"))
    assert (out, err.count("Thinking: Hm\\x1b.\n\n")) == ("ok\nok\n", 2)
    assert model.prompts[1] == "a|Hm\x1b.ok|b|<think>"

    model = use_fake(script=says("ok"), template=THINKER)
    assert cli("chat", "--reasoning", "off", stdin=typed("a"))[1] == "ok\n"
    assert model.prompts == ["a|"]


def test_a_reply_cannot_steer_the_terminal(cli, use_fake):
    use_fake(script=says("\x1b]52;c;x\x07\x9b2J\r\n\tü\b"))
    assert cli("chat", stdin=typed("a"))[1] == "\\x1b]52;c;x\\x07\\x9b2J\n\tü\\x08\n"


def test_no_control_character_but_line_ends_and_tabs_is_printable():
    shown = printable("".join(map(chr, range(0x3000))))
    assert {char for char in shown if unicodedata.category(char) == "Cc"} == {"\n", "\t"}


def test_a_model_without_a_template_is_refused_at_once(cli, use_fake):
    use_fake(template=None)
    status, _, err = cli("chat")
    assert status == 1
    assert "skipstone generate" in err


def test_a_bad_sampling_flag_is_refused_at_once(cli, use_fake):
    use_fake()
    status, _, err = cli("chat", "--top-p", 7)
    assert status == 1
    assert "top_p" in err
