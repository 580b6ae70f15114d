"""An OUTPUT that is named `.csv`."""

import codecs
import csv
import json
import shutil
from pathlib import Path

import pytest

from skipstone.batch import journal
from skipstone.batch.job import BatchJob
from skipstone.batch.journal import partial_of
from skipstone.batch.rows import CHAT, RESPONSES, InputFile
from skipstone.batch.table.cells import encode_record, escape_formula, split_records
from skipstone.batch.table.output import CsvOutput
from skipstone.batch.table.replies import reply_fields, reply_text, schema_keys
from skipstone.batch.template import PromptTemplate
from skipstone.chat.settings import ChatSettings
from skipstone.errors import SkipstoneError
from tests.batch.jobs import command, kill_after, mixed_records, rows_of, text_of, write_lines
from tests.server.harness import user

SAMPLES = Path(__file__).with_name("sample")
ID = "skipstone_row_v1"
FLAGS = ("--max-tokens", 4, "--threads", 1)
TICKETS = ["id,prompt,note", '1,"Grüße,\n""you""",=1+1', "2,,-5", "3,apple pie,"]


def records_of(file):
    with file.open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream, strict=True))


def dicts_of(file):
    header, *records = records_of(file)
    return [dict(zip(header, cells, strict=True)) for cells in records]


def object_of(**constants):
    properties = {key: {"const": value} for key, value in constants.items()}
    closed = {"required": list(constants), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


@pytest.fixture
def job(cli, tiny_model, tmp_path):
    def run(*flags, output=tmp_path / "out.csv"):
        status, _, err = cli("batch", tiny_model, run.source, output, *FLAGS, *flags)
        return status, err

    run.source, run.output = write_lines(tmp_path / "in.csv", TICKETS), tmp_path / "out.csv"
    return run


@pytest.fixture
def stored(tmp_path):
    """Opens the journal of the stored sample's job, which needs no model."""
    header = rows_of(SAMPLES / "table.csv.partial")[0]
    assert (header.pop("skipstone_batch_version"), header.pop("skipstone_csv_version")) == (1, 1)
    job = BatchJob(**header | {"chat": ChatSettings(**header["chat"])})
    source = InputFile(SAMPLES / "tickets.csv", template=PromptTemplate(job.template))

    def opened():
        table = CsvOutput(opened.output, source, job.defaults)
        return journal.open_journal(opened.output, job, source.count, table)

    opened.output, opened.whole = tmp_path / "table.csv", (SAMPLES / "table.csv").read_bytes()
    return opened


def test_a_row_has_the_inputs_columns_and_the_reply_that_jsonl_has(job, tmp_path):
    status, err = job()
    assert (status, "1 failed, as on line 4" in err) == (0, True)
    job(output=tmp_path / "out.jsonl")
    first, empty, last = rows_of(tmp_path / "out.jsonl")
    digest = first["id"].split("_")[2]
    assert job.output.read_bytes().startswith(codecs.BOM_UTF8)
    assert records_of(job.output) == [
        ["id", "prompt", "note", "reply", "error", ID],
        ["1", 'Grüße,\n"you"', "'=1+1", escape_formula(text_of(first)), "", f"0_{digest}"],
        ["2", "", "-5", "", empty["error"]["message"], f"1_{digest}"],
        ["3", "apple pie", "", escape_formula(text_of(last)), "", f"2_{digest}"],
    ]


def test_each_key_of_a_schema_has_a_column_and_no_name_hides_another(job):
    write_lines(job.source, [",prompt,note,Note,reply,=x,", "7,a,b,c,d,e,"])
    values = {"label": "@é", "note": [1], "error": None, "n": -2}
    assert job("--json-schema", json.dumps(object_of(**values)), "--max-tokens", 99)[0] == 0
    header, cells = records_of(job.output)
    assert header == [
        *("column_1", "prompt", "note", "Note_2", "reply", "'=x"),
        *("reply_2", "label", "note_3", "error_2", "n", "error", ID),
    ]
    assert json.loads(cells.pop(6)) == values
    assert cells[:-1] == ["7", "a", "b", "c", "d", "e", "'@é", "[1]", "", "-2", ""]


def test_json_that_the_token_limit_cuts_is_an_error(job):
    status, err = job("--json-schema", json.dumps(object_of(label="a long label")))
    row = dicts_of(job.output)[0]
    assert (status, "3 failed" in err) == (1, True)
    assert (row["reply"][0], row["label"], "Raise --max-tokens" in row["error"]) == ("{", "", True)


def test_requests_of_every_route_show_their_text(job, tmp_path):
    form = {"type": "json_schema", "name": "x", "schema": object_of(a=1)}
    records = [
        {"body": {"input": "a", "text": {"format": form}, "max_output_tokens": 20}},
        {"body": {"prompt": "a", "guided_choice": ["=A1"]}},
        {"body": {"messages": user("a"), "guided_choice": ["é"], "n": 2}},
        '{"body": {"prompt": "cut sh',
        {"prompt": "a", "tag": "\ud800"},
    ]
    job.source = write_lines(tmp_path / "in.jsonl", records)
    assert job()[0] == 0
    rows = dicts_of(job.output)
    assert [row["reply"] for row in rows[:4]] == ['{"a": 1}', "'=A1", '["é", "é"]', ""]
    assert (rows[0]["a"], json.loads(rows[1]["body"])) == ("1", records[1]["body"])
    assert ("not valid JSON" in rows[3]["error"], rows[4]["tag"]) == (True, r"\ud800")


def test_calls_and_vectors_are_shown_as_json():
    calls, vectors = [{"function": {"name": "f"}}], {"object": "list", "data": [[0.5]]}
    called = {"choices": [{"message": {"content": None, "tool_calls": calls}}]}
    assert (json.loads(reply_text(called)), json.loads(reply_text(vectors))) == (calls, vectors)
    assert reply_fields('{"a": 1.10, "b": "null", "c": 1e999}') == {
        "a": "1.10",
        "b": "null",
        "c": "1e999",
    }


def test_a_schemas_keys_are_found_however_it_is_given():
    inner = {"anyOf": [object_of(a=1), object_of(b={"nested": 1}), {"$ref": "#/$defs/T"}]}
    schema = {"$ref": "#/$defs/T", "$defs": {"T": inner}}
    for url, body in [
        (CHAT, {"guided_json": json.dumps(schema)}),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": schema}}}),
    ]:
        assert schema_keys(url, body) == ("a", "b")
    assert schema_keys(CHAT, {"guided_json": "{"}) == schema_keys(CHAT, {"guided_json": 3}) == ()


def test_only_what_could_be_a_formula_is_escaped():
    for cell in ("=A1", "+1", "-1+A1", "- item", "@SUM(A1)", "\tx", "\rx", "  =A1", "\uff1dA1"):
        assert escape_formula(cell) == f"'{cell}"
    for cell in ("", "a=b", "-5", "-0.25", "-1.234,50", "-1e-3", "'=A1", " a"):
        assert escape_formula(cell) == cell


def test_no_formula_is_left_where_cells_are_split_at_semicolons_and_lines():
    for text in ("x;=1+1;y", "ok\n=1+1\nz", "a\r\n-HYPERLINK(1)", "a;+cmd|' /C x'!A0", 'a;"=1'):
        record = encode_record(["1", escape_formula(text)]).decode()
        cells = [c for row in csv.reader(record.splitlines(), delimiter=";") for c in row]
        assert not [cell for cell in cells if cell.lstrip('"').startswith(tuple("=+-@"))]
    prose = "Three:\n- Paris (France); -5 degrees\n+ more!"
    assert escape_formula(prose) == prose


def test_only_a_row_with_a_schema_fails_for_being_cut_short(job):
    free = {"messages": user("Hello"), "ignore_eos": True}
    bodies = [{"messages": user("Hello"), "guided_json": object_of(label="a long label")}, free]
    rows = [{"custom_id": str(i), "url": CHAT, "body": body} for i, body in enumerate(bodies)]
    job.source = write_lines(job.source.with_suffix(".jsonl"), rows)
    job()
    assert [bool(row["error"]) for row in dicts_of(job.output)] == [True, False]


def test_a_job_killed_in_mid_record_writes_the_bytes_of_an_unbroken_one(cli, tiny_model, tmp_path):
    source = write_lines(tmp_path / "in.jsonl", mixed_records(300))
    unbroken, output = tmp_path / "unbroken.csv", tmp_path / "out.CSV"
    assert cli("batch", tiny_model, source, unbroken, *FLAGS)[0] == 0
    kept = kill_after(20, output, command(tiny_model, source, output, *FLAGS))
    status, _, err = cli("batch", tiny_model, source, output, *FLAGS)
    assert (status, f"{kept} of 300 rows are done" in err, "15 failed" in err) == (0, True, True)
    assert output.read_bytes() == unbroken.read_bytes()
    assert not partial_of(output).exists()


def test_a_deleted_row_is_answered_again_and_an_edited_one_is_kept(job):
    job()
    header, first, empty, last = records_of(job.output)
    last[3] = "corrected"
    with job.output.open("w", encoding="utf-8", newline="") as stream:  # As an editor saves it.
        csv.writer(stream, lineterminator="\n").writerows([header, last, [""] * 6, empty])
    status, err = job()
    assert (status, "2 of 3 rows are done" in err, "as on line 4" in err) == (0, True, True)
    assert records_of(job.output) == [header, first, empty, last]


def test_another_jobs_table_and_the_input_itself_are_left_alone(job):
    job()
    for output, flags, problem in [
        (job.output, ["--system", "s"], "another input, model or settings"),
        (job.output, ["--json-schema", json.dumps(object_of(a=1))], "another input, model or"),
        (job.source, [], "is not from a batch job"),
    ]:
        before = output.read_bytes()
        status, err = job(*flags, output=output)
        assert (status, problem in err, output.read_bytes()) == (1, True, before)
        assert not partial_of(output).exists()


@pytest.mark.parametrize("finished", [False, True])
def test_a_job_that_was_started_as_jsonl_under_that_name_ends_as_jsonl(
    job, tmp_path, monkeypatch, finished
):
    def stop(_):
        raise SkipstoneError("stopped")

    jsonl = tmp_path / "out.jsonl"
    with monkeypatch.context() as patch:
        patch.setattr(journal.Journal, "finish", stop)
        job(output=jsonl)
    unfinished = partial_of(jsonl).read_bytes()
    job(output=jsonl)
    earlier = job.output if finished else partial_of(job.output)
    earlier.write_bytes((jsonl.read_bytes() if finished else unfinished)[:-40])
    status, err = job()
    assert (status, "2 of 3 rows are done" in err, "stays JSONL" in err) == (0, True, True)
    assert job.output.read_bytes() == jsonl.read_bytes()


@pytest.mark.parametrize("name", ["table.csv", "table.csv.partial"])
def test_the_stored_samples_of_version_1_open(stored, tmp_path, name):
    shutil.copy(SAMPLES / name, tmp_path)
    with stored() as opened:
        assert (opened.done, opened.failed) == (3, 1)
        opened.finish()
    assert stored.output.read_bytes() == stored.whole


def test_a_table_that_ends_anywhere_keeps_its_whole_rows(stored):
    with (SAMPLES / "table.csv").open("rb") as stream:
        ends = [stream.tell() - len(b"\r\n") for _ in split_records(stream)][1:]
    for size in range(len(stored.whole)):
        stored.output.write_bytes(stored.whole[:size])
        with stored() as opened:
            assert opened.done == sum(end <= size for end in ends), size
        partial_of(stored.output).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        (b"_v1", b"_v2", "another version"),
        (b'"reply"', b'"reply","mine"', "edited"),
        (b'","', b'";"', "edited"),
        (b'"t1"', b'"t1', "edited"),
        (b',"2_', b',"3_', "edited"),
        ("ü".encode(), "ü".encode("cp1252"), "edited"),
        (b"", b"a note", "edited"),
    ],
)
def test_a_table_that_cannot_be_read_back_is_left_alone(stored, old, new, problem):
    edited = stored.whole.replace(old, new) if old else stored.whole + new
    stored.output.write_bytes(edited)
    with pytest.raises(SkipstoneError, match=problem), stored():
        pass
    assert stored.output.read_bytes() == edited
