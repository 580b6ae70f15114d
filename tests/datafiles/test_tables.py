"""A table's cells stay in their columns, for every reader of data files."""

import pytest

from skipstone.batch.embed.texts import TextFile
from skipstone.batch.rows import InputFile
from skipstone.batch.template import PromptTemplate
from skipstone.bench.schemas.cases import read_cases
from skipstone.datafiles.prompts import read_prompts
from skipstone.datafiles.records import read_records, unique_names
from skipstone.datafiles.text import DataFileError

READERS = {
    "train and bench": read_prompts,
    "batch": InputFile,
    "batch --template": lambda file: InputFile(file, template=PromptTemplate("Say {prompt}")),
    "embed": lambda file: TextFile(file, None, None, skip_bad_rows=True),
    "bench schemas": read_cases,
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "prompt,schema\nWhat is rain, briefly?,"),
        ("a.csv", "prompt,schema,\nWhat is rain, briefly?,,"),
        ("a.csv", "prompt,schema,note\nWhat is rain, briefly?,,"),
        ("a.csv", "schema;prompt\n{};Finish this;"),
        ("a.tsv", "prompt\tschema\nWhat is\train?\t \n"),
        ("a.txt", "prompt,schema\nWhat is rain, briefly?,"),
    ],
)
def test_a_row_with_too_many_cells_is_refused_even_if_the_last_are_empty(
    tmp_path, reader, name, content
):
    (tmp_path / name).write_text(content)
    with pytest.raises(DataFileError, match=r"line 2: this row has \d cells .* Put quotes"):
        READERS[reader](tmp_path / name)


def test_every_cell_with_text_has_a_name_of_its_own(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text(',text,note,Note,,\n0,"a, b",c,d,,e\n,,,,,,,,\n1,f\n')
    assert [record for _, record in read_records(file, ["text"], bool)] == [
        {"column_1": "0", "text": "a, b", "note": "c", "Note_2": "d", "column_6": "e"},
        {"column_1": "1", "text": "f", "note": "", "Note_2": ""},
    ]
    assert unique_names(["a", "a_2", "A", "a_2", "a"]) == ["a", "a_2", "A_3", "a_2_2", "a_4"]


@pytest.mark.parametrize(
    ("name", "content", "first_column"),
    [
        ("a.csv", '"Ticket\nID",Subject,Body\n1,A,b', "Ticket\nID"),
        ("a.csv", 'Report\n"Ticket\n(new)\nID";Subject;Body\n1;A;b', "Ticket\n(new)\nID"),
        ("a.csv", "Subject,All,\n\nID,Subject,Body\n1,A,b", "ID"),
        ("a.txt", "Ticket ID\tSubject\tBody\n1\tA\tb", "Ticket ID"),
    ],
)
def test_a_spreadsheets_header_is_found(tmp_path, name, content, first_column):
    (tmp_path / name).write_text(content, encoding="utf-16")
    [(line, record)] = read_records(tmp_path / name, ["subject", "body"], bool)
    assert record == {first_column: "1", "Subject": "A", "Body": "b"}
    assert line == content.count("\n") + 1


@pytest.mark.parametrize("line", ["Question\tWhy is it so?", "Question, then answer it"])
def test_prose_that_spells_a_column_is_no_header(tmp_path, line):
    (tmp_path / "a.txt").write_text(line)
    assert read_records(tmp_path / "a.txt", ["question"], bool) == [(1, line)]


def test_a_csv_in_a_legacy_encoding_is_told_excels_name_for_utf_8(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\nGrüße", encoding="cp1252")
    with pytest.raises(DataFileError, match=r'line 2: .*"CSV UTF-8"'):
        read_prompts(tmp_path / "a.csv")
