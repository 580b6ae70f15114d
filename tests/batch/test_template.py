"""`--template` and `--system`."""

import json
import shutil

import pytest

from skipstone.batch.rows import InputFile
from skipstone.batch.template import PromptTemplate
from tests.batch.jobs import rows_of, text_of, write_lines
from tests.server.harness import user

FLAGS = ("--max-tokens", 4, "--threads", 1)


def prompts(file, template):
    source = InputFile(file, template=PromptTemplate(template))
    rows = [row for row, _ in source.rows_with_columns()]
    return [row.problem or row.body["messages"][0]["content"] for row in rows]


@pytest.mark.parametrize(
    ("name", "lines", "template", "expected"),
    [
        ("a.csv", ["Tickets", "SUBJECT;body", "a;b", "c;"], "{subject}: {Body}", ["a: b", "c: "]),
        ("a.csv", ["No.,Price: EUR", "1,2"], "{no.} {Price: EUR} {no.}", ["1 2 1"]),
        ("a.csv", ["a,b", r"{b}\1,{{x}}"], '{{"k": {a}}} {b}', [r'{"k": {b}\1} {{x}}']),
        ("a.jsonl", [{"a": 0, "b": None, "c": ["é", True]}], "{a}|{b}|{c}", ['0||["é", true]']),
        ("a.jsonl", [{"method": "GET", "url": "/", "body": {}}], "{method} {url}", ["GET /"]),
        ("a.txt", ["one", "two"], "Say {text}", ["Say one", "Say two"]),
    ],
)
def test_a_template_is_filled_once_from_the_rows_columns(tmp_path, name, lines, template, expected):
    assert prompts(write_lines(tmp_path / name, lines), template) == expected


def test_a_row_that_cannot_fill_the_template_gets_an_error(tmp_path):
    records = [{"a": "x", "b": "y"}, {"a": "x"}, {"a": " ", "b": None}, {"a": "\ud800", "b": ""}]
    good, lacking, empty, broken = prompts(write_lines(tmp_path / "a.jsonl", records), "{a} {b}")
    assert good == "x y"
    assert "has 'a', but not 'b'" in lacking
    assert "empty" in empty
    assert "half a character" in broken


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("{subject} {bdy}", "has 'subject', 'body', but not 'bdy'"),
        ("{subjct}", "not a header with one of these columns: subjct"),
        ("Classify {{subject}}", "names no column"),
        ("", "names no column"),
        ('{subject} as {"label": 1}', "Write a brace of the text twice"),
        ("{subject} {}", "Write a brace of the text twice"),
    ],
)
def test_a_mistaken_template_is_refused_before_a_model_is_looked_for(
    cli, tmp_path, template, problem
):
    source = write_lines(tmp_path / "in.csv", ["subject,body", "a,b"])
    status, _, err = cli("batch", "absent/", source, tmp_path / "out.csv", "--template", template)
    assert (status, problem in err) == (1, True), err


def test_a_table_without_a_prompt_column_is_told_of_the_flag(cli, tmp_path):
    source = write_lines(tmp_path / "in.csv", ["subject,body", "a,b"])
    status, _, err = cli("batch", "absent/", source, tmp_path / "out.csv")
    assert (status, "--template" in err) == (1, True)


def test_the_system_message_goes_to_each_chat_that_has_none(cli, tiny_model, tmp_path):
    def answers(name, records, *flags):
        source, output = write_lines(tmp_path / f"{name}.jsonl", records), tmp_path / name
        assert cli("batch", tiny_model, source, output, *FLAGS, *flags)[0] == 0
        bodies = [row["response"]["body"] for row in rows_of(output)]
        return [(body["usage"], body.get("choices"), body.get("instructions")) for body in bodies]

    system = [{"role": "system", "content": "Be brief."}]
    unchanged = [
        {"system": "Own.", "prompt": "a"},
        {"body": {"input": "a", "instructions": "Own."}},
        {"body": {"input": [{"role": "developer", "content": "Own."}, *user("a")]}},
        {"body": {"prompt": "a"}},
    ]
    bare = [{"turns": ["a", "b"]}, {"body": {"messages": user("a")}}, {"body": {"input": "a"}}]
    spelled_out = [
        {"system": "Be brief.", "turns": ["a", "b"]},
        {"body": {"messages": [*system, *user("a")]}},
        {"body": {"input": "a", "instructions": "Be brief."}},
    ]
    found = answers("flag", bare + unchanged, "--system", "Be brief.")
    assert found == answers("plain", spelled_out + unchanged)


def test_a_templates_prompt_is_answered_as_if_the_file_held_it(cli, tiny_model, tmp_path):
    table = write_lines(tmp_path / "in.csv", ["id,subject", "t1,apple pie"])
    plain = write_lines(tmp_path / "in.txt", ["Classify: apple pie"])
    cli("batch", tiny_model, table, tmp_path / "a", *FLAGS, "--template", "Classify: {subject}")
    cli("batch", tiny_model, plain, tmp_path / "b", *FLAGS)
    (filled,), (expected,) = rows_of(tmp_path / "a"), rows_of(tmp_path / "b")
    assert (filled["custom_id"], text_of(filled)) == ("t1", text_of(expected))
    assert filled["response"]["body"]["usage"] == expected["response"]["body"]["usage"]


def test_a_system_message_that_no_row_could_get_is_refused(
    cli, tiny_model, tiny_embedder, tmp_path
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    config = json.loads((base / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    source = write_lines(tmp_path / "in.txt", ["a"])
    for model, flags, problem in [
        (base, [], "no chat template"),
        (tiny_model, ["--raw"], "not allowed with"),
        (tiny_embedder, ["--task", "embed"], "Leave out --system"),
    ]:
        status, _, err = cli("batch", model, source, tmp_path / "out", "--system", "s", *flags)
        assert (status != 0, problem in err) == (True, True), err


def test_an_output_with_another_spreadsheets_name_is_said_to_be_jsonl(cli, tiny_model, tmp_path):
    write_lines(tmp_path / "in.txt", ["a"])
    _, _, err = cli(
        "batch", tiny_model, tmp_path / "in.txt", tmp_path / "out.xlsx", "--max-tokens", 1
    )
    assert "will be JSONL" in err
    assert len(rows_of(tmp_path / "out.xlsx")) == 1
