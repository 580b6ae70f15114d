"""Targets that read text. Each takes a scratch folder, and gives a function that runs one case."""

import json
from contextlib import closing, suppress

from skipstone import SkipstoneError
from skipstone.batch.embed.texts import TextFile
from skipstone.batch.rows import InputFile
from skipstone.chat.formats import CALL_FORMATS, REASONING_FORMATS
from skipstone.chat.formats.base import Call
from skipstone.chat.parser import ReplyFormat
from skipstone.client.response import RawResponse, read_body
from skipstone.client.result import to_result
from skipstone.datafiles.prompts import read_prompts
from skipstone.datafiles.traffic import TrafficLog
from tests.chat.test_parser import MORE_WORDS, TOOLS, cut, stream
from tests.fuzz.mutate import mutate_bytes, mutate_json


def tool_calls(_folder):
    """Nothing raises, the cuts between pieces change nothing, and every call is strict JSON."""

    def case(rng):
        form = rng.choice(list(CALL_FORMATS.values()))
        thinking = rng.choice(list(REASONING_FORMATS.values()))
        arguments = {"port": "Hull", "days": 2, "code": None, "more": [{"a": 1.5}, "é"]}
        calls = [Call("get_time", {}), Call("get_tide", {"x": mutate_json(rng, 0), **arguments})]
        text = (form.separator or "").join(map(form.write, rng.sample(calls, rng.randint(1, 2))))
        text = rng.choice(["", "Let me see. "]) + text
        text = f"{thinking.opening}Hm.{thinking.closing}{text}" if thinking else text
        words = MORE_WORDS.get(type(form).__name__, [])
        markers = [
            each.encode() for each in (form.opening, *form.markers, *(thinking or ()), *words)
        ]
        text = mutate_bytes(rng, text.encode(errors="replace"), markers).decode(errors="replace")
        tools = {**TOOLS, "get_tide": {"properties": {}} | _as_dict(mutate_json(rng, schema))}
        shape = ReplyFormat(thinking, bool(thinking) and rng.random() < 0.3, form, tools)
        reason = rng.choice(["stop", "length"])
        whole = stream(shape, [text], reason)
        assert stream(shape, cut(rng, text), reason) == whole, text
        json.dumps(whole, ensure_ascii=False, allow_nan=False).encode()

    schema = TOOLS["get_tide"]
    return case


def _as_dict(value):
    return value if isinstance(value, dict) else {}


_CALL = {"index": 0, "id": "c", "function": {"name": "f", "arguments": {"a": "é"}}}
_USAGE = {"prompt_tokens": 5, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 1}}
_CHUNKS = [
    {"model": "m", "choices": [{"delta": {"content": "Hé", "reasoning": "hm"}}], "error": None},
    {"choices": [{"delta": {"content": [{"text": "y"}], "tool_calls": [_CALL]}}]},
    {"choices": [{"text": "!", "finish_reason": "stop"}], "usage": _USAGE},
    {"choices": [], "mtplx_stats": {"ttft_s": 0.1, "tok_s": 9, "active_memory_bytes": 5}},
]


def event_streams(_folder):
    """Only Skipstone's errors are raised, and the cuts between packets change nothing."""

    def outcome(status, pieces):
        recording = RawResponse(0.0, status, "1", [(1.0, piece) for piece in pieces])
        try:
            return repr(to_result(read_body(recording), 0.0))
        except SkipstoneError as error:
            return repr(error)

    def case(rng):
        chunks = mutate_json(rng, _CHUNKS)
        chunks = [json.dumps(chunk) for chunk in (chunks if isinstance(chunks, list) else [chunks])]
        events = "".join(f": hi\nevent: x\ndata: {each}\n\n" for each in [*chunks, "[DONE]"])
        data = rng.choice([events, events, *chunks[:1]]).encode()
        if rng.random() < 0.5:
            data = mutate_bytes(rng, data, [b"data:", b"[DONE]", b'"error":{"code":1},'])
        status = rng.choice([200] * 8 + [302, 429])
        assert outcome(status, cut(rng, data)) == outcome(status, [data]), data

    return case


RECORDS = [
    {"prompt": "Hi", "system": "Be brief.", "max_tokens": 3},
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]},
    {"conversations": [{"from": "human", "value": "Hi"}]},
    {"turns": ["One", "Two"]},
    {"instruction": "Add", "input": "1 2"},
    {"skipstone_traffic_version": 1, "input_ids": [1, 2], "output_ids": [3]},
    {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Hi"}},
]
_TABLE = (
    'Title\nid,prompt,input_ids,messages\n1,"Hi, ""you""\nthere",,\n2,Hé,"[1, 2]",\n3,,,"[{}]"\n'
)


def input_file(rng, folder):
    records = mutate_json(rng, rng.sample(RECORDS, rng.randint(1, 3)))
    lines = "".join(f"{json.dumps(each)}\n" for each in records) if type(records) is list else "1"
    suffix, text = rng.choice(
        [
            (".jsonl", lines),
            (".jsonl", lines),
            (".json", json.dumps(rng.choice([records, {"data": records}]), indent=1)),
            (".csv", _TABLE),
            (".tsv", _TABLE.replace(",", "\t")),
            (".txt", rng.choice(["One\n\nTwo\n", f"```json\n{lines}```\n", _TABLE[6:]])),
        ]
    )
    data = text.encode(rng.choice(["utf-8"] * 5 + ["utf-8-sig", "utf-16"]))
    file = folder / f"input{suffix}"
    file.write_bytes(
        mutate_bytes(rng, data) if "json" not in suffix or rng.random() < 0.4 else data
    )
    return file


def prompt_files(folder):
    """Only Skipstone's errors are raised, and every prompt that is read can be sent."""

    def case(rng):
        file = input_file(rng, folder)
        with suppress(SkipstoneError):
            for prompt in read_prompts(file, rng.choice([None, None, None, "prompt", "body"])):
                sent = prompt.question() or prompt.token_ids
                assert sent, prompt
                json.dumps(sent, ensure_ascii=False, allow_nan=False).encode()

    return case


def batch_inputs(folder):
    """A file is refused whole, or gives each of its rows once, as a request or as a problem."""

    def case(rng):
        try:
            source = InputFile(input_file(rng, folder), rng.choice([None, None, None, "prompt"]))
        except SkipstoneError:
            return
        rows = [row for part in source.windows(lambda _: False, raw=False) for row in part]
        assert sorted(row.number for row in rows) == list(range(source.count))
        assert all(bool(row.url) != bool(row.problem) for row in rows)
        "".join(f"{row.custom_id}{row.problem}" for row in rows).encode()

    return case


def embed_inputs(folder):
    """A file is refused whole, or gives each of its rows once, with an id that JSON can hold."""

    def case(rng):
        fields = rng.choice([None, None, "prompt"]), rng.choice([None, None, "body"])
        try:
            source = TextFile(input_file(rng, folder), *fields, skip_bad_rows=True)
        except SkipstoneError:
            return
        rows = [row for chunk in source.chunks() for row in chunk]
        assert len(rows) == source.count
        assert all(bool(row.text) != bool(row.problem) for row in rows)
        written = [(row.id, row.text, row.problem) for row in rows]
        json.dumps(written, ensure_ascii=False, allow_nan=False).encode()

    return case


def traffic_logs(folder):
    """A file is refused and left alone, or keeps its whole lines and gains one."""
    file = folder / "traffic.jsonl"
    line = b'{"skipstone_traffic_version":1,"model":"m","input_ids":[1],"output_ids":[2]}\n'

    def case(rng):
        file.write_bytes(before := mutate_bytes(rng, line * 2))
        try:
            with closing(TrafficLog(file)) as log:
                log.add("m", [1], [2])
        except SkipstoneError:
            assert file.read_bytes() == before
        else:
            assert file.read_bytes() == before[: before.rfind(b"\n") + 1] + line

    return case
