"""What compiles, what is refused and with which words, and what compiling may cost."""

import enum
import json
import subprocess
import sys
import threading

import jsonschema
import pydantic
import pytest

from skipstone import Constraint, RequestError, SamplingParams
from skipstone.engine.continuation import ContinuationTokenizer
from skipstone.grammar import compiler
from skipstone.grammar.compiler import GrammarCompiler
from skipstone.grammar.source import grammar_source
from skipstone.loaded import LoadedModel
from skipstone.text.tokenizer import Tokenizer
from skipstone.types import Request
from tests.engine.driver import Driver
from tests.fake_backend import END, FakeBackend
from tests.grammar.pieces import PIECES, PROMPT, WIDTH, driver, run


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def samples(schema, count=8):
    """What a model of noise writes, as far as it finishes."""
    done = run(constraint=Constraint(json=schema), n=count, temperature=1, seed=0, max_tokens=200)
    values = [json.loads(c.text) for c in done.choices if c.finish_reason == "stop"]
    assert values
    return values


FRUIT = {"enum": ["fig", "pear"]}
CRATE = closed(fruit={"$ref": "#/$defs/Fruit"})


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"Crate": CRATE, "Fruit": FRUIT}, "$ref": "#/$defs/Crate"},
        {"$defs": {"Fruit": FRUIT, "Crate": CRATE}, "$ref": "#/$defs/Crate"},
        closed(kids={"type": "array", "items": {"$ref": "#"}, "maxItems": 2}),
        {"type": "integer", "multipleOf": 9, "minimum": 10, "maximum": 999},
        closed(word={"type": "string", "pattern": "^[a-c]{3}$"}, none={"const": "<|end|>"}),
    ],
    ids=["definitions", "in the other order", "tree", "multipleOf", "pattern"],
)
def test_a_schema_is_enforced(schema):
    for value in samples(schema):
        jsonschema.validate(value, schema)


def test_a_pydantic_model_is_its_schema():
    class Crate(pydantic.BaseModel, extra="forbid"):
        fruit: enum.StrEnum("Fruit", ["fig", "pear"])
        count: int = pydantic.Field(ge=1, le=9)

    for value in samples(Crate):
        Crate.model_validate(value)
    assert set(samples(pydantic.TypeAdapter(bool))) == {True, False}


def test_a_whitespace_pattern_chooses_the_layout():
    schema = closed(a={"type": "null"})
    assert run(constraint=Constraint(json=schema)).text == '{"a": null}'
    assert run(constraint=Constraint(json=schema, whitespace_pattern="")).text == '{"a":null}'
    spaced = Constraint(json=json.dumps(schema), whitespace_pattern=r"[ \n]{1,4}")
    assert run('{\n  "a": null\n}', constraint=spaced).text == '{\n  "a": null\n}'


def test_every_end_token_of_a_model_ends_a_text():
    for end in (0, END):
        engine = Driver(FakeBackend(WIDTH, script=[51, end]), PIECES, eos=(END, 0))
        reply = engine.run(PROMPT, constraint=Constraint(regex="3+"))
        assert reply.choices[0].token_ids == (51, end)


def test_attributes_inside_strings_are_only_text():
    grammar = 'start: "[stop temperature=0]" // [capture]'
    assert not grammar_source(Constraint(grammar=grammar)).interpreted
    assert run(constraint=Constraint(grammar=grammar)).text == "[stop temperature=0]"


LOOP = {"$ref": "#/$defs/a"}
REFUSED = [
    ({"json": {"type": "array", "uniqueItems": True}}, "`uniqueItems`"),
    ({"json": {"not": {"minLength": 2}}}, "`not`"),
    ({"json": {"not": {"minLength": 2}, "x-guidance": {"lenient": True}}}, "`not`"),
    ({"json": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "`oneOf`"),
    ({"json": {"type": "string", "format": "tide"}}, "format: tide"),
    ({"json": {"$ref": "#"}}, "only to itself"),
    ({"json": {"$defs": {"a": LOOP}, "properties": {"x": LOOP}}}, "only to itself"),
    ({"json": {"anyOf": [{}, {"$ref": "#/anyOf/1"}]}}, "only to itself"),
    ({"json": closed(x={"$ref": "#"})}, "without end"),
    ({"json": {"$ref": "other.json"}}, "other.json"),
    ({"json": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
    ({"json": "{"}, "not valid JSON"),
    ({"json": False}, "no value"),
    ({"json": [1]}, "not list"),
    ({"json": {"const": float("nan")}}, "JSON cannot"),
    ({"json": {"const": "\ud800"}}, "JSON cannot"),
    ({"json": {"pattern": "(a{1000}){1000}"}}, "repeats"),
    ({"regex": "((a{100}){100}){100}"}, "repeats"),
    ({"json": {"name": "fruit", "strict": True, "schema": FRUIT}}, "under `schema`"),
    ({"json": {"name": "pick", "parameters": FRUIT}}, "under `parameters`"),
    ({"regex": "(a"}, "unclosed group"),
    ({"regex": 5}, "must be text"),
    ({"regex": "a", "trigger": ""}, "trigger"),
    ({"regex": "a", "whitespace_pattern": " "}, "`json` only"),
    ({"choice": []}, "at least one"),
    ({"choice": "yes"}, "a list"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": "root ::= ("}, "GBNF"),
    ({"regex": "a", "choice": ["a"]}, "regex and choice"),
    ({}, "has none"),
]


@pytest.mark.parametrize(("fields", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_what_cannot_be_enforced_is_refused_before_any_pass(fields, words):
    engine = driver()
    with pytest.raises(RequestError, match=words) as caught:
        engine.add(PROMPT, constraint=Constraint(**fields))
    assert caught.value.param == "constraint"
    assert engine.engine.idle


UNDER_A_CAP = """
import resource
from skipstone import Constraint, RequestError
from tests.grammar.pieces import run

run(constraint=Constraint(regex="a"))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, resource.RLIM_INFINITY))
resource.setrlimit(resource.RLIMIT_CPU, (20, resource.RLIM_INFINITY))
deep, wide = {}, {}
for _ in range(5000):
    deep = {"items": deep}
for _ in range(30):
    wide = {"anyOf": [wide] * 10}
links = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(9000)}
links["d9000"] = {"uniqueItems": True}  # Or the chain would be rewritten as its last link.
rules = "".join(f"r{i}: r{i + 1}\\n" for i in range(25_000))
for fields in (
    {"json": deep},
    {"json": '{"items":' * 50_000},
    {"json": wide},
    {"json": {"const": "a" * 2**20}},
    {"choice": ["a" * 1000] * 10**6},
    {"json": {"$ref": "#/$defs/d0", "$defs": links}},
    {"grammar": "start: r0\\n" + rules + 'r25000: "a"'},
    {"grammar": 'start: "' + '\\\\"' * 100_000},
    {"grammar": "start: /" + "\\\\/" * 100_000},
    {"regex": "a{" + "1" * 400_000},
):
    try:
        run(constraint=Constraint(**fields))
    except RequestError as error:
        print(repr(error))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_huge_and_deep_constraints_are_refused_under_caps_on_memory_and_time(pytestconfig):
    command = [sys.executable, "-c", UNDER_A_CAP]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = ["64 deep"] * 2 + ["512 KiB"] * 3 + ["stack to compile"] * 2
    expected += ["The constraint"] * 3  # Unclosed, so a scan that starts over takes minutes.
    for words, line in zip(expected, done.stdout.splitlines(), strict=True):
        assert words in line


def test_a_large_constraint_that_is_sound_compiles():
    words = [f"w{number}" for number in range(5000)]
    assert run(constraint=Constraint(choice=words)).text in words


def test_compiled_grammars_are_reused_and_bounded(monkeypatch):
    made, build = [], GrammarCompiler._build
    monkeypatch.setattr(GrammarCompiler, "_build", lambda self, d: made.append(d) or build(self, d))
    cache = GrammarCompiler(PIECES, WIDTH, frozenset([END]))
    favourite = grammar_source(Constraint(regex="kept"))
    for number in range(compiler.MAX_USES + 10):
        cache.compile(favourite)
        cache.compile(grammar_source(Constraint(regex=str(number))))
        assert len(cache._cache) <= compiler.MAX_CACHED_GRAMMARS
    assert made.count(favourite.document()) == 2
    monkeypatch.setattr(compiler, "MAX_CACHED_BYTES", 300)
    cache.compile(grammar_source(Constraint(regex="new")))
    assert 0 < cache._cached_bytes() <= 300


def test_a_compiled_grammar_is_shared_only_within_a_salt(monkeypatch):
    made, build = [], GrammarCompiler._build
    monkeypatch.setattr(GrammarCompiler, "_build", lambda self, d: made.append(d) or build(self, d))
    for salt, builds in [("a", 1), ("a", 1), ("b", 2), (None, 3), ("b", 3)]:
        run(constraint=Constraint(regex="salted"), cache_salt=salt)
        assert len(made) == builds


def test_a_prompt_that_gets_no_reply_is_not_healed():
    prompt, options = PIECES.encode("Go a"), {"constraint": Constraint(regex="b+"), "heal": True}
    assert driver().run(prompt, **options, max_tokens=1).prompt_token_ids == tuple(prompt[:-1])
    assert driver().run(prompt, **options, max_tokens=0).prompt_token_ids == tuple(prompt)


def test_streams_go_on_while_a_constraint_compiles(monkeypatch):
    entered, leave, build = threading.Event(), threading.Event(), GrammarCompiler._build

    def slow(self, document):
        if "slow" in document:
            entered.set()
            assert leave.wait(30)
        return build(self, document)

    def reply(regex):
        params = SamplingParams(constraint=Constraint(regex=regex))
        return model.submit(Request(id="", prompt=PROMPT, params=params)).result().text

    monkeypatch.setattr(GrammarCompiler, "_build", slow)
    model = LoadedModel("fake", FakeBackend(WIDTH), PIECES)
    waiting = threading.Thread(target=reply, args=["slow"])
    waiting.start()
    assert entered.wait(30)
    assert reply("quick") == "quick"
    leave.set()
    waiting.join()
    model.close()


def test_a_start_does_not_import_llguidance():
    code = "import sys, skipstone.llm, skipstone.server.app; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_text_is_spelt_exactly_and_never_as_a_special_token(smol_135m):
    tokenizer = Tokenizer.load(smol_135m)
    for data in (b" a  b\n", b"<|im_end|>", "🦊".encode()[:3], b""):
        tokens = ContinuationTokenizer(tokenizer).encode(data)
        assert b"".join(map(tokenizer.token_bytes, tokens)) == data
        assert not tokenizer.special_tokens.keys() & set(tokens)


def test_text_that_the_model_cannot_spell_fails_and_is_not_skipped(smol_135m):
    tokenizer = Tokenizer.load(smol_135m)
    engine = Driver(FakeBackend(tokenizer.vocab_size), tokenizer, eos=(2,))
    request_id = engine.add([100], constraint=Constraint(choice=["a\x04b"]))
    engine.finish()
    assert "cannot spell" in engine.failures[request_id].message
