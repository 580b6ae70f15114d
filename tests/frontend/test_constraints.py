"""Constraints on every generating route. Unscripted, the fake model writes random bytes."""

import json
import re
import threading

import jsonschema
import pydantic
import pytest

from skipstone.grammar.compiler import GrammarCompiler
from tests.grammar.pieces import PIECES
from tests.protocols.openai.test_responses import RESPONSES, respond
from tests.protocols.openai.test_tools import THINKER, complete
from tests.server.fakes import says, with_specials
from tests.server.harness import CHAT, COMPLETIONS, user


def having(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def as_format(schema, **more):
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, **more}}


FLAG, FLAG_TEXT = having(ok={"type": "boolean"}), r'\{"ok": (true|false)\}'
LARK = 'start: "a" /[0-9]/'
OLD_TAG = {"structures": [{"begin": "<f=a>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f="]}
FRUIT, CRATE = {"enum": ["fig", "lime"]}, having(fruit={"$ref": "#/$defs/Fruit"})


@pytest.mark.parametrize("route", [{"prompt": "Hi"}, {"messages": user("Hi")}], ids=str)
def test_every_spelling_is_enforced(serve_fake, stream, route):
    server = serve_fake()
    doubled = {"guided_grammar": LARK, "guided_decoding_backend": "guidance"}
    open_flag = {"properties": FLAG["properties"], "type": "object", "required": ["ok"]}
    vllm = [
        ({"json": FLAG}, FLAG_TEXT),
        ({"json": FLAG, "disable_any_whitespace": True}, FLAG_TEXT.replace(" ", "")),
        ({"json": FLAG, "whitespace_pattern": r"\t"}, r'\{\t*"ok"\t*:\t*(true|false)\t*\}'),
        ({"json": open_flag, "disable_additional_properties": True}, FLAG_TEXT),
        ({"regex": "[ab]{3}"}, "[ab]{3}"),
        ({"choice": ["yes", "no"]}, "yes|no"),
        ({"grammar": 'root ::= "b" [0-9]'}, r"b\d"),
    ]
    for fields, pattern in [
        *(({"structured_outputs": options}, pattern) for options, pattern in vllm),
        ({"response_format": as_format(FLAG)}, FLAG_TEXT),
        ({"response_format": {"type": "json_object", "schema": FLAG}}, FLAG_TEXT),
        ({"guided_json": json.dumps(FLAG), "response_format": {"type": "text"}}, FLAG_TEXT),
        ({"guided_json": FLAG, "guided_whitespace_pattern": ""}, FLAG_TEXT.replace(" ", "")),
        ({"guided_regex": "c{2}"}, "cc"),
        ({"guided_choice": ["up"]}, "up"),
        (doubled | {"structured_outputs": {"grammar": LARK}}, r"a\d"),
    ]:
        for answer in server.ask_all(**route, **fields, max_tokens=60, n=3, seed=1, stream=stream):
            assert re.fullmatch(pattern, answer.text), fields
            assert answer.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_json_mode_gives_an_object(serve_fake, fields):
    assert serve_fake(script=says('["a": 1}')).ask(messages=user("Hi"), **fields).text == '{"a": 1}'


def test_the_openai_package_parses_replies_into_a_model(serve_fake, stream):
    class Flag(pydantic.BaseModel):
        ok: bool

    server = serve_fake()
    asked = {"model": "fake", "messages": user("Hi"), "response_format": Flag}
    assert isinstance(server.openai.chat.completions.parse(**asked).choices[0].message.parsed, Flag)
    response = server.openai.responses.parse(model="fake", input="Hi", text_format=Flag)
    assert isinstance(response.output_parsed, Flag)
    form = {"type": "json_schema", "name": "flag", "schema": FLAG}
    response = respond(server, stream, input="Hi", text={"format": form})
    assert re.fullmatch(FLAG_TEXT, response.output_text)


def test_characters_of_several_tokens_arrive_whole(smol, stream):
    answer = smol.ask(messages=user("Hi"), guided_regex="🦊語🦉", stream=stream)
    assert answer.text == "🦊語🦉"
    assert answer.usage.completion_tokens > 3


def test_a_model_that_loves_whitespace_still_closes_the_object(serve_fake, stream):
    fields = {"logit_bias": {"32": 100, "10": 100}, "max_tokens": 300, "stream": stream}
    answer = serve_fake().ask(messages=user("Hi"), response_format=as_format(FLAG), **fields)
    assert (answer.finish_reason, list(json.loads(answer.text))) == ("stop", ["ok"])


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"Crate": CRATE, "Fruit": FRUIT}, "$ref": "#/$defs/Crate"},
        {"$defs": {"Fruit": FRUIT, "Crate": CRATE}, "$ref": "#/$defs/Crate"},
        having(kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 1}),
        {"type": "integer", "multipleOf": 9, "minimum": 10, "maximum": 500},
    ],
)
def test_references_and_multiples_are_enforced(serve_fake, stream, schema):
    fields = {"response_format": as_format(schema), "n": 8, "seed": 3, "stream": stream}
    for answer in serve_fake().ask_all(messages=user("Hi"), **fields):
        jsonschema.validate(json.loads(answer.text), schema)


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"type": "array", "uniqueItems": True}, "`uniqueItems`"),
        ({"not": {"minLength": 2}}, "`not`"),
        ({"$defs": {"A": {"$ref": "#/$defs/A"}}, "$ref": "#/$defs/A"}, "`$ref`"),
        ({"enum": ["a" * 600_000]}, "512 KiB"),
        (nested(70), "64 deep"),
    ],
    ids=range(5),
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_pass(
    serve_fake, stream, schema, words
):
    server, flat = serve_fake(), {"type": "json_schema", "schema": schema, "strict": True}
    strict = as_format(schema, strict=True)
    for path, field, body in [
        (CHAT, "response_format", {"messages": user("Hi"), "response_format": strict}),
        (COMPLETIONS, "guided_json", {"prompt": "Hi", "guided_json": schema}),
        (RESPONSES, "text.format", {"input": "Hi", "text": {"format": flat}}),
    ]:
        error = server.refusal(path, body | {"stream": stream})
        assert error["param"] == field
        assert words in error["message"]
    assert not server.backend.passes


@pytest.mark.parametrize("strict", [{}, {"strict": False}], ids=str)
def test_a_format_that_is_not_strict_is_relaxed_with_a_warning(serve_fake, stream, strict):
    slug = {"type": "string", "pattern": "^(?!-)[a-z-]+$", "maxLength": 2}
    schema = having(slug=slug, mode={"const": "a"})
    server = serve_fake(script=says('{"slug": "-1", "mode": "b"}'))
    expected = '{"slug": "-1", "mode": "a"}', ["The reply is not held to `pattern` (at slug)."]
    form = as_format(schema, **strict)
    for path, body in [(CHAT, {"messages": user("Hi")}), (COMPLETIONS, {"prompt": "Hi"})]:
        body |= {"response_format": form, "max_tokens": 60}
        assert server.ask(**body, stream=stream).text == expected[0]
        reply = (
            server.events(path, **body)[-1] if stream else server.http.post(path, json=body).json()
        )
        assert reply["warnings"] == expected[1]
    flat = {"type": "json_schema", "name": "reply", "schema": schema, **strict}
    response = respond(server, stream, input="Hi", text={"format": flat})
    assert (response.output_text, response.warnings) == expected
    both = {"prompt": "Hi", "response_format": form, "guided_json": schema}
    assert "cannot be enforced" in server.refusal(COMPLETIONS, both)["message"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_choice": ["a"], "guided_regex": "a"}, "two different forms"),
        ({"structured_outputs": {"regex": "a", "json_object": True}}, "two different forms"),
        ({"structured_outputs": {"regexp": "a"}}, "regexp"),
        ({"response_format": {"type": "yaml"}}, "yaml"),
        ({"response_format": {"type": "json_schema"}}, "add a `schema`"),
        ({"response_format": {"type": "json_schema", "json_schema": FLAG}}, "`schema`"),
        ({"guided_regex": "("}, "cannot be enforced"),
        ({"guided_choice": []}, "at least one"),
        ({"guided_regex": "a", "use_beam_search": True}, "cannot use `guided_regex`"),
        ({"structural_tag": "{"}, "structural tag"),
        ({"structural_tag": {"format": {"type": "star"}}}, "star"),
        ({"structural_tag": OLD_TAG | {"triggers": ["<g"]}}, "<f=a>"),
    ],
)
def test_a_bad_constraint_is_named(serve_fake, fields, words):
    error = serve_fake().refusal(COMPLETIONS, {"prompt": "Hi", **fields})
    assert error["param"] == next(iter(fields))
    assert words in error["message"]


def test_a_constraint_waits_for_the_reasoning(serve_fake, stream):
    server = serve_fake(template=THINKER, script=says('Any [text].</think>{"ok": true}'))
    message = complete(server, stream, response_format=as_format(FLAG)).choices[0].message
    assert (message.reasoning, message.content) == ("Any [text].", '{"ok": true}')
    reply = complete(server, stream, response_format=as_format(FLAG), enable_thinking=False, seed=1)
    assert re.fullmatch(FLAG_TEXT, reply.choices[0].message.content)
    assert not reply.usage.completion_tokens_details.reasoning_tokens


def test_a_constraint_compiles_once_and_stalls_no_other_request(serve_fake, monkeypatch):
    server, prepare = serve_fake(), GrammarCompiler.prepare
    calls = []

    def meanwhile(compiler, request):
        other = threading.Thread(target=lambda: calls.append(server.ask("A", max_tokens=1)))
        other.start()
        other.join(30)
        return prepare(compiler, request)

    monkeypatch.setattr(GrammarCompiler, "prepare", meanwhile)
    assert server.ask("Hi", guided_choice=["a"]).text == "a"
    assert len(calls) == 1


def test_a_text_prompt_is_healed_and_still_echoed_whole(serve_fake, stream):
    def script(history):
        return PIECES.encode("://")[0]

    server = serve_fake(tokenizer=PIECES, script=script)
    fields = {"guided_regex": "(//|;)x", "logprobs": 0, "stream": stream}
    echoed = server.ask("go:", echo=True, **fields)
    assert (echoed.text, echoed.joined("tokens")) == ("go://x", ["g", "o", "://", "x"])
    assert echoed.joined("text_offset") == [0, 1, 2, 5]
    plain = server.ask("go:", **fields)
    assert (plain.text, plain.joined("text_offset")) == ("//x", [0, 2])
    assert server.ask("ago:", echo=True, truncate_prompt_tokens=3, **fields).text == "go://x"
    assert server.ask(PIECES.encode("go:"), **fields).usage.prompt_tokens == 3


@pytest.mark.parametrize("specials", [(), ("<f=", "</f>")])
def test_a_structural_tag_leaves_the_text_around_it_free(serve_fake, stream, specials):
    tokenizer, text = with_specials(*specials), 'So <b> <f=a>{"ok": true}</f> and <f'
    script = tokenizer.encode(text.replace("ok", "no").replace("=a", "=z") + "<|end|>")
    server = serve_fake(tokenizer=tokenizer, script=script)
    for fields in [
        {"response_format": {"type": "structural_tag", **OLD_TAG}},
        {"structured_outputs": {"structural_tag": json.dumps(OLD_TAG)}},
    ]:
        assert server.ask(messages=user("Hi"), **fields, stream=stream).text == text


def test_the_newer_structural_tags_compose(serve_fake):
    def tag(begin, content, end):
        return {"type": "tag", "begin": begin, "content": content, "end": end}

    digit = tag("<", {"type": "regex", "pattern": r"\d"}, ">")
    words = [{"type": "const_string", "value": value} for value in "xy"]
    elements = [
        tag("(", {"type": "any_text"}, "))"),
        {"type": "or", "elements": words},
        {"type": "tags_with_separator", "tags": [digit], "separator": ",", "at_least_one": True},
        {"type": "json_schema", "json_schema": FLAG},
        {"type": "triggered_tags", "triggers": ["<"], "tags": [digit], "stop_after_first": True},
    ]
    form = {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}
    server = serve_fake(script=says('?a)b))y<1>,<2>{"no": true} so <3? more'))
    answer = server.ask(messages=user("Hi"), response_format=form)
    assert answer.text == '(a)b))y<1>,<2>{"ok": true} so <3>'
