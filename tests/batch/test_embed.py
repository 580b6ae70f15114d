"""`skipstone embed`: the files that it reads and writes, and the rows that it refuses."""

import csv
import io
import json
import tracemalloc

import numpy as np
import pytest

from skipstone.batch.embed.texts import TextFile
from tests.batch.jobs import rows_of, write_lines

TEXTS = ["the apple, and a pie", 'hello "world"', "a cat; a dog", "Grüße 🦊"]
RECORDS = [{"id": f"0{at}", "text": text} for at, text in enumerate(TEXTS)]
LONG = "apple " * 200


@pytest.fixture
def embed(cli, tiny_embedder, tmp_path):
    """Embeds a file with that name and content, and gives the status, stderr and any rows."""

    def run(name, content, *flags, model=tiny_embedder, encoding="utf-8", newline=None):
        source, output = tmp_path / name, tmp_path / "out.jsonl"
        source.write_text(content, encoding=encoding, newline=newline)
        output.unlink(missing_ok=True)
        status, out, err = cli("embed", model, source, output, "--threads", 1, *flags)
        assert (out, list(tmp_path.glob("*.partial"))) == ("", [])
        return status, err, rows_of(output) if output.exists() else None

    return run


def table(records, delimiter=","):
    out = io.StringIO()
    writer = csv.DictWriter(out, list(records[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return out.getvalue()


def jsonl(records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def column(rows, key):
    return [row[key] for row in rows]


def test_the_vectors_are_those_of_sentence_transformers(embed, tiny_embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    reference = SentenceTransformer(str(tiny_embedder), prompts={"query": "query "}, device="cpu")
    reference.save(str(folder := tmp_path / "saved"), create_model_card=False)
    cases = {
        (): {},
        ("--prompt", "hello "): {"prompt": "hello "},
        ("--prompt-name", "query"): {"prompt_name": "query"},
        ("--dimensions", 8, "--normalize"): {"truncate_dim": 8, "normalize_embeddings": True},
    }
    texts = [*TEXTS, LONG]
    for flags, options in cases.items():
        flags = (*flags, "--truncate", "--quantization", "none")
        _, _, rows = embed("in.txt", "\n".join(texts), *flags, model=folder)
        expected = reference.encode(texts, **options)
        np.testing.assert_allclose(column(rows, "embedding"), expected, atol=1e-4)


def test_every_layout_gives_the_same_vectors_and_keeps_its_ids(embed):
    _, _, plain = embed("in.txt", "\n\n".join(TEXTS))
    assert (column(plain, "id"), column(plain, "line")) == ([None] * 4, [1, 3, 5, 7])
    renamed = [{"Key": each["id"], "Review": each["text"], "text": "x"} for each in RECORDS]
    beir = [{"_id": each["id"], "title": "x", "contents": each["text"]} for each in RECORDS]
    for name, content, *flags in [
        ("in.jsonl", jsonl(RECORDS)),
        ("in.json", json.dumps({"data": RECORDS}, indent=2)),
        ("beir.jsonl", jsonl(beir)),
        ("in.csv", "My notes\n\n" + table(RECORDS, ";")),
        ("in.tsv", table(renamed, "\t"), "--field", "review", "--id-field", "key"),
    ]:
        for saved in ({}, {"encoding": "utf-16", "newline": "\r\n"}):
            _, _, rows = embed(name, content, *flags, **saved)
            assert column(rows, "embedding") == column(plain, "embedding"), name
            assert column(rows, "id") == column(RECORDS, "id")


def test_an_id_keeps_its_type(embed):
    ids = [0, "7", 2**70, 1.5, None, "\u2028\x1b"]
    records = [{"id": each, "text": "a"} for each in (*ids, {"$oid": "5f"})]
    assert column(embed("in.jsonl", jsonl(records))[2], "id") == [*ids, "5f"]


def test_an_array_has_the_same_vectors_and_its_ids_beside_it(embed, cli, tiny_embedder, tmp_path):
    _, _, rows = embed("in.jsonl", jsonl(RECORDS))
    status, _, err = cli("embed", tiny_embedder, tmp_path / "in.jsonl", tmp_path / "v.npy")
    assert (status, "v.ids.jsonl" in err) == (0, True)
    array = np.load(tmp_path / "v.npy")
    assert (array.dtype, array.tolist()) == (np.float32, [row.pop("embedding") for row in rows])
    assert rows_of(tmp_path / "v.ids.jsonl") == rows


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"text": LONG}, ["has 202 tokens", "is 160 tokens", "give --truncate"]),
        ({"text": " "}, ["empty"]),
        ({"text": None}, ["empty"]),
        ({"text": 7}, ["7 is not a text"]),
        ({"text": ["a"]}, ["not a text"]),
        ({"text": "\ud83d"}, ["half a character"]),
        ({"txt": "a"}, ["'txt'", "--field"]),
        ({"query": "a", "passage": "b"}, ["`passage` or in `query`", "--field"]),
        ({"text": "a", "id": [1]}, ["--id-field"]),
        ({"text": "a", "id": float("nan")}, ["--id-field"]),
        ('{"text": "cut sh', ["not valid JSON"]),
    ],
)
def test_a_bad_row_is_named_before_any_work_or_else_skipped(embed, bad, words):
    line = bad if isinstance(bad, str) else json.dumps(bad)
    content = f"{jsonl(RECORDS[:2])}{line}\n{jsonl(RECORDS[2:])}"
    status, err, rows = embed("in.jsonl", content)
    assert (status, rows, "Embedding" in err) == (1, None, False)
    for part in ("in.jsonl, line 3: ", *words, "--skip-bad-rows leaves out such rows: 1 of 5"):
        assert part in err
    status, err, rows = embed("in.jsonl", content, "--skip-bad-rows")
    assert (status, column(rows, "line"), "1 of 5 rows, as on line 3" in err) == (
        0,
        [1, 2, 4, 5],
        True,
    )


@pytest.mark.parametrize(
    ("name", "content", "flags", "problem"),
    [
        ("in.txt", "\n \n", [], "holds no texts"),
        ("in.txt", LONG, ["--skip-bad-rows"], "No row is usable"),
        ("in.txt", "a\nb", ["--field", "text"], "no fields"),
        ("in.csv", "review,stars\na,5", [], "not a header"),
        ("in.csv", "text\na", ["--id-field", "key"], "not 'key'"),
        ("in.txt", "a", ["--dimensions", 9999], "`dimensions` must be"),
        ("in.txt", "a", ["--prompt-name", "absent"], "no prompt named"),
        ("in.txt", "a", ["--prompt", LONG], "The prompt has 200 tokens"),
    ],
)
def test_mistakes_leave_no_file(embed, name, content, flags, problem):
    status, err, rows = embed(name, content, *flags)
    assert (status, rows) == (1, None)
    assert problem in err


def test_other_kinds_of_model_are_refused(embed, tiny_model, tiny_reranker):
    assert "--task" in embed("in.txt", "a", model=tiny_model)[1]
    assert "is a reranker" in embed("in.txt", "a", model=tiny_reranker)[1]
    assert len(embed("in.txt", "a\nb", "--task", "embed", model=tiny_model)[2]) == 2


@pytest.mark.parametrize(
    ("theirs", "output"),
    [
        ("in.jsonl", "in.jsonl"),
        ("v.jsonl", "v.jsonl"),
        ("v.jsonl.partial", "v.jsonl"),
        ("v.npy", "v.npy"),
        ("v.ids.jsonl", "v.npy"),
        ("v.csv", "v.csv"),
    ],
)
def test_others_files_are_refused_before_any_model_is_looked_for(cli, tmp_path, theirs, output):
    source = write_lines(tmp_path / "in.jsonl", RECORDS)
    before = source.read_bytes()
    (tmp_path / theirs).write_bytes(before)
    status, _, err = cli("embed", tmp_path / "absent", source, tmp_path / output)
    assert (status, theirs in err, (tmp_path / theirs).read_bytes()) == (1, True, before)
    assert {file.name for file in tmp_path.iterdir()} == {"in.jsonl", theirs}


@pytest.mark.parametrize("name", ["in.txt", "in.csv", "in.jsonl"])
def test_reading_takes_no_more_memory_for_a_larger_file(tmp_path, name):
    def peak_bytes(count):
        records = [{"text": "apple pie " * 100}] * count
        content = {"in.csv": table(records), "in.jsonl": jsonl(records)}
        (tmp_path / name).write_text(content.get(name, f"{records[0]['text']}\n" * count))
        tracemalloc.start()
        try:
            assert TextFile(tmp_path / name, None, None, skip_bad_rows=False).count == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(3000) < peak_bytes(300) + 100_000
