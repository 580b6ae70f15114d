"""`skipstone bench schemas`."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from skipstone.bench.schemas.cases import SchemaCase, read_cases
from skipstone.datafiles.text import DataFileError

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CLOSED = FLAG | {"additionalProperties": False}


def test_the_benchmark_counts_what_fails_and_says_why(cli, tiny_model, tmp_path):
    pair = {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "additionalProperties": False}
    tests = [(True, {"a": 1, "b": 2}), (True, {"b": 2, "a": 1}), (False, {"a": 3})]
    tests.append((False, {"a": 1}))  # Mislabelled, so that the count has something to find.
    records = [
        {"id": "flag", "schema": CLOSED},
        {"id": "not", "schema": {"not": {}}},
        {"id": "long", "schema": {"type": "string", "minLength": 999}},
        {
            "id": "pair",
            "schema": pair | {"type": "object"},
            "tests": [{"valid": valid, "data": data} for valid, data in tests],
        },
    ]
    (file := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, records)))
    command = ["bench", "schemas", tiny_model, "--schemas", file, "--max-tokens", 30]
    report = json.loads(cli(*command, "--json")[1])
    coverage, replies, speed = report["coverage"], report["replies"], report["speed"]
    assert list(coverage["refused"].values()) == [["not"]]
    assert coverage["valid_rejected"] == {"keys in another order than the schema's": ["pair"]}
    assert (coverage["valid_accepted"], coverage["invalid_accepted"]) == (1, ["pair"])
    assert (list(replies["unfinished"].values()), replies["invalid"]) == ([["long"]], {})
    assert [side["valid"] for side in speed["sides"].values()] == [2, 2]
    assert "Schemas compiled" in cli(*command, "--only", "flag")[1]


class Peer(BaseHTTPRequestHandler):
    """Answers each schema with the status, text and finish reason in its `title`."""

    def do_GET(self):
        self.send(200, {"data": [{"id": "theirs"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        status, text, finish = 200, "", "length"
        if form := body.get("response_format"):
            status, text, finish = json.loads(form["json_schema"]["schema"]["title"])
        choice = {"message": {"content": text}, "finish_reason": finish}
        self.send(
            status, {"choices": [choice] if finish else [], "usage": {"completion_tokens": 7}}
        )

    def send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def test_a_peers_replies_are_timed_and_judged(cli, tiny_model, tmp_path):
    def bench(*answers):
        records = [{"schema": CLOSED | {"title": json.dumps(answer)}} for answer in answers]
        (file := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, records)))
        flags = f"--checks speed --max-tokens 30 --threads 1 --json --peer-url {url}"
        return cli("bench", "schemas", tiny_model, "--schemas", file, *flags.split())

    with HTTPServer(("127.0.0.1", 0), Peer) as server:
        server.bodies, url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        good, wrong = (200, '{"ok": true}', "stop"), (200, '{"ok": 1}', "stop")
        _, out, _ = bench(good, wrong, (200, '{"ok"', "length"), (400, "", "stop"))
        status, _, err = bench((200, "", None))
        server.shutdown()
    peer = json.loads(out)["speed"]["sides"]["peer"]
    assert [peer[key] for key in ("tokens", "refused", "finished", "valid")] == [21, 1, 2, 1]
    assert peer["tokens_per_s"] == pytest.approx(21 / peer["seconds"])
    warming, timed = server.bodies[:2]
    assert (warming["max_tokens"], timed["max_tokens"], timed["model"]) == (1, 30, "theirs")
    assert warming["messages"] == timed["messages"]
    assert status
    assert "not a chat completion" in err


def test_a_schema_may_be_json_text(tmp_path):
    record = {"schema": json.dumps(CLOSED), "tests": None}
    (file := tmp_path / "schemas.jsonl").write_text(json.dumps(record))
    assert read_cases(file) == [SchemaCase("1", CLOSED, [])]


@pytest.mark.parametrize(
    "record",
    [CLOSED, {"schema": "{"}, {"schema": 3}, {"schema": {}, "tests": [{"valid": "no", "data": 1}]}],
)
def test_a_record_of_another_form_is_refused_by_its_line(tmp_path, record):
    (file := tmp_path / "schemas.jsonl").write_text('{"schema": {}}\n' + json.dumps(record))
    with pytest.raises(DataFileError, match="line 2: write a record"):
        read_cases(file)


def test_the_judge_tells_a_wrong_reply_from_a_schema_that_it_cannot_read():
    flag, letters = SchemaCase("", CLOSED, []), SchemaCase("", {"pattern": r"\p{L}"}, [])
    verdicts = [flag.validate(text)[0] for text in ('{"ok": true}', '{"ok": 1}', '{"ok"')]
    assert verdicts == ["valid", "invalid", "invalid"]
    assert letters.validate('"a"')[0] == "unjudged"
