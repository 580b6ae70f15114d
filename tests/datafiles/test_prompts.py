import csv
import io
import json

import pytest

from skipstone.datafiles.prompts import read_prompts
from skipstone.datafiles.text import DataFileError, read_text

TEXTS = ["Grüße, 🦊; hello", 'Say "no"\u2028twice', "[1] is 3.50"]
ROWS = [{"id": at, "prompt": text} for at, text in enumerate(TEXTS)]


def table(delimiter=",", rows=ROWS):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def jsonl(rows, between="\n", **options):
    return between.join(json.dumps(row, ensure_ascii=False, **options) for row in rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, field=None, **options):
        if isinstance(content, bytes):
            (tmp_path / name).write_bytes(content)
        else:
            (tmp_path / name).write_text(content, **{"encoding": "utf-8", **options})
        return read_prompts(tmp_path / name, field)

    return read


LAYOUTS = {
    "plain.jsonl": jsonl(ROWS),
    "spaced.jsonl": "\n" + jsonl(ROWS, "  \n \n") + "\n\n",
    "joined.jsonl": jsonl(ROWS, "\n\ufeff"),
    "strings.jsonl": jsonl(TEXTS),
    "indented.jsonl": jsonl(ROWS, indent=2),
    "lines.json": jsonl(ROWS),
    "array.JSON": json.dumps(ROWS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "notepad.jsonl.txt": jsonl(ROWS),
    "noted.jsonl": "// Mine\n" + jsonl(ROWS, "\n# Next\n"),
    "pasted.txt": f"```json\n{jsonl(ROWS)}\n```\n",
    "pasted.csv": f"```csv\n{table()}```",
    "plain.csv": table(),
    "excel.csv": "sep=;\n" + table(";") + ";\n",
    "titled.csv": "My prompts,\n\n" + table().replace("id,prompt", "ID, Prompt "),
    "column.csv": table(rows=[{"question": text} for text in TEXTS]),
    "tabs.tsv": table("\t"),
    "tabs.txt": table("\t"),
    "plain.txt": "\n\n".join(TEXTS) + " \n",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_prompts_read_the_same_however_they_were_saved(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            prompts = read(name, LAYOUTS[name], encoding=encoding, newline=newline)
            assert [prompt.text for prompt in prompts] == TEXTS, (encoding, newline)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.jsonl", '\n"a"\n\n"b"', [2, 4]),
        ("a.json", '{"n": 2,\n"data": [\n"a",\n\n{"text":\n"b"}]}', [3, 5]),
        ("a.csv", 'Title\nprompt\n"a\n\na"\n\nb', [3, 7]),
        ("a.txt", "Question, then answer.\n\n[Draft] b", [1, 3]),
    ],
)
def test_a_prompt_knows_the_line_on_which_it_starts(read, name, content, lines):
    assert [prompt.line for prompt in read(name, content, newline="\r\n")] == lines


CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"turns": ["a", "b"]}, {"text": "a", "follow_ups": ("b",)}),
        ({"question": "a", "answer": "b"}, {"text": "a"}),
        ({"messages": None, "prompt": " a\n"}, {"text": " a\n"}),
        ({"instruction": "a", "input": "b", "output": "c"}, {"text": "a\n\nb"}),
        ({"input_ids": [1, 2]}, {"token_ids": [1, 2]}),
        (CHAT, {"messages": CHAT}),
        ({"custom_id": "x", "body": {"messages": CHAT}}, {"messages": CHAT}),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
            {"messages": CHAT},
        ),
        (
            {"system": "s", "prompt": "a"},
            {"messages": [{"role": "system", "content": "s"}, CHAT[0]]},
        ),
    ],
)
def test_the_common_layouts_of_data_sets(read, record, expected):
    for copies in (1, 2):
        prompts = read("a.jsonl", jsonl([record] * copies))
        assert [{key: getattr(p, key) for key in expected} for p in prompts] == [expected] * copies


def test_a_cell_may_hold_a_conversation_or_a_very_long_text(read):
    [prompt] = read("a.csv", table(rows=[{"messages": json.dumps(CHAT)}]))
    assert (prompt.messages, prompt.question()) == (CHAT, CHAT[:1])
    assert read("a.csv", "text\n" + "a" * 200_000)[0].text == "a" * 200_000


def test_half_a_character_in_a_system_field_is_refused(read):
    with pytest.raises(DataFileError, match=r"line 1: .*half a character"):
        read("a.jsonl", r'{"system": "\ud800", "prompt": "a"}')


def test_a_named_field_wins(read):
    assert read("a.jsonl", '{"prompt": "a", "My Text": "b"}', "my text")[0].text == "b"
    assert read("a.csv", "prompt,My Text\na,b", "my text")[0].text == "b"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n{"prompt": oops}\n"c"', "line 2: .*not valid JSON at column 12"),
        ("a.jsonl", '"a"\n{"prompt": "b"\n\n{"prompt": "c"}', "line 2: .*not valid JSON"),
        ("a.jsonl", '"a"\n{"prompt": "b"\n\n', "line 2: .*not valid JSON"),
        ("a.jsonl", '"a"\n' + "[" * 5000, "line 2: .*too deep"),
        ("a.jsonl", '"a"\n{"title": "b"}', "line 2: .*'title', but none"),
        ("a.jsonl", '"a"\n"\\ud83e"', "line 2: .*half a character"),
        ("a.json", '[\n"a",\n{"prompt": 3}]', "line 3: 3 is not a prompt"),
        ("a.json", '[\n{"messages": [{"role": "user"}]}]', "line 2: message 1 needs"),
        ("a.json", '[\n"a",\n]', "line 2: .*a comma follows the last item"),
        ("a.json", "[]", "no prompts"),
        ("a.csv", "id,prompt\n1,a\n2,", "line 3: the prompt is empty"),
        ("a.csv", "prompt\na\nb, c", "line 3: .*Put quotes"),
        ("a.csv", 'prompt\na\n"b\nc', "line 3: .*badly quoted"),
        ("a.csv", "\nWhat is it?\nWhy?", "line 2: .*not a header"),
        ("a.csv", "prompt,Prompt\na,b", "line 1: two columns"),
        ("a.txt", "a\r\nGrüße".encode("cp1252"), "line 2: .*UTF-8"),
        ("a.txt", "ab".encode("utf-16-le"), "line 1: .*UTF-8"),
        ("a.txt", b"a\0stray zero", "line 1: .*zero bytes"),
        ("a.txt", b"ab\nc\0d", "line 2: .*zero bytes"),
        ("a.txt", "a\nb\n".encode("utf-8-sig") + b"\xff", "line 3: .*not Unicode"),
        ("a.txt", "\ufeffa\nb\nc".encode("utf-16-be")[:-1], "line 3: .*not Unicode"),
        ("a.txt", "\ufeff \n", "no prompts"),
        ("a.xlsx", b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_fault_is_named_with_its_line(read, name, content, message):
    with pytest.raises(DataFileError, match=message):
        read(name, content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_size_limit_may_fall_inside_a_character(tmp_path, encoding):
    size = (tmp_path / "a.txt").write_bytes("\ufeffa🦊".encode(encoding))
    assert read_text(tmp_path / "a.txt", size - 1) == "a"


def test_a_table_saved_by_columns_is_not_taken_for_one_conversation(read):
    with pytest.raises(DataFileError, match="line 1: this list could be several prompts"):
        read("columns.json", json.dumps({"id": [0, 1, 2], "prompt": TEXTS}))
    assert [prompt.text for prompt in read("a.json", json.dumps({"prompts": TEXTS}))] == TEXTS
    (prompt,) = read("b.json", json.dumps({"turns": TEXTS}))
    assert [prompt.text, *prompt.follow_ups] == TEXTS


def test_merged_data_sets_read_the_same_as_a_table(read):
    rows = [{"messages": None, "prompt": text} for text in TEXTS]
    assert read("a.csv", table(rows=rows)) == read("a.jsonl", jsonl(rows))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("block_bytes", [4, 5, 7, 64])
def test_lines_do_not_depend_on_where_the_blocks_end(tmp_path, monkeypatch, encoding, block_bytes):
    monkeypatch.setattr("skipstone.datafiles.text._BLOCK_BYTES", block_bytes)
    file, lines = tmp_path / "a.txt", ["Grüße", "", "🦊" * 9, "a", "", "", "last"]
    for end in ("\n", "\r\n", "\r", "\r\r\n"):
        file.write_bytes(end.join(lines).encode(encoding))
        assert read_text(file).split("\n") == lines
    for damage, problem in ((b"\xe9 ", "not Unicode"), (b"\0", "zero bytes")):
        file.write_bytes("\r\n".join(lines).encode() + damage + b"\nmore")
        with pytest.raises(DataFileError, match=f"line 7: .*{problem}"):
            read_text(file)
