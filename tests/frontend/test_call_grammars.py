"""What a tool's grammar accepts, read with no passes: any order, quoted markers, custom tools."""

import json
from itertools import permutations

import pytest

from skipstone.bench.schemas.cases import SchemaCase
from skipstone.bench.schemas.tools import check_tools
from skipstone.chat.formats import CALL_FORMATS
from skipstone.chat.formats.base import Call
from skipstone.chat.parser import ReplyFormat, ReplyParser
from skipstone.chat.tools import resolve_tools
from skipstone.errors import RequestError
from skipstone.frontend.constraints import tools as tool_grammars
from skipstone.grammar import compiler
from tests.frontend.test_constraints import having
from tests.frontend.test_tool_choice import BOUNDED, FORMATS, FREE, tool
from tests.server.fakes import fake_model, with_specials

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
KINDS = ["hermes", "qwen3_xml", "glm47", "gemma4"]


@pytest.fixture(autouse=True)
def small_grammars_need_no_trial_process(monkeypatch):
    monkeypatch.setattr(compiler, "needs_trial", lambda document: len(document) > 10_000)


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["text", "special"])
def model_for(request):
    models = []

    def load(name):
        form = CALL_FORMATS[name]
        specials = filter(None, (form.opening, *form.markers) * request.param)
        models.append(fake_model(tokenizer=with_specials(*specials))[0])
        return models[-1]

    yield load
    for model in models:
        model.close()


class Offered:
    """Tools, of which the one named `f` is called."""

    def __init__(self, model, name, *tools):
        self.form, tool_set = CALL_FORMATS[name], resolve_tools(tools, "required")
        reply = ReplyFormat(call_format=self.form, tool_set=tool_set, schemas=tool_set.schemas)
        constraint, self.warnings, schemas = tool_grammars.tool_constraint(model, reply)
        self._reply = reply._replace(schemas=schemas)
        self.read = model.compiler.reader(constraint, (self.form.opening, *self.form.markers))

    def takes(self, **arguments):
        """Whether the grammar accepts the call. If so, the parser must read it back."""
        text = self.form.write(call := Call("f", arguments))
        if self.read(text) is not None:
            return False
        parts = ReplyParser(self._reply).push(text, "stop")
        assert [part for part in parts if isinstance(part, Call)] == [call]
        return True


def custom(syntax, definition):
    form = {"type": "grammar", "grammar": {"syntax": syntax, "definition": definition}}
    return {"type": "custom", "custom": {"name": "f", "format": form}}


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_come_in_any_order_once_each_unless_strict(model_for, name):
    inner = {"type": "object", "properties": {"x": INTEGER, "y": STRING}, "required": ["y"]}
    schema = {"properties": {"limit": INTEGER, "more": inner, "path": STRING}, "required": ["path"]}
    model = model_for(name)
    offered = Offered(model, name, tool("f", schema))
    for pairs in permutations({"limit": 1, "more": {"y": "b", "x": 2}, "path": "a"}.items()):
        assert offered.takes(**dict(pairs))
    assert offered.takes(path="a")
    assert not any(offered.takes(**each) for each in ({}, {"limit": 1}, {"path": "", "more": {}}))
    twice = offered.form.write(Call("f", {"path": "a", "limit": 1, "other": 1}))
    assert offered.read(twice.replace("other", "limit")) is not None
    strict = Offered(model, name, tool("f", schema, strict=True))
    assert (strict.takes(limit=1, path="a"), strict.takes(path="a", limit=1)) == (True, False)


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_an_object_of_hundreds_of_properties_keeps_its_required_ones(model_for, name):
    schema = {"properties": {f"p{n}": INTEGER for n in range(510)}, "required": ["p99"]}
    model = model_for(name)
    offered = Offered(model, name, tool("f", schema))
    assert offered.takes(p509=1, p99=2, p0=3)
    assert not any([offered.warnings, offered.takes(p0=1), offered.takes(p99=1, p509="a")])
    assert Offered(model, name, tool("f", schema, strict=True)).takes(p0=1, p99=2)


@pytest.mark.parametrize("name", KINDS)
def test_a_root_may_be_a_reference_or_a_union(model_for, name):
    options = [having(kind={"const": "id"}, value=INTEGER), having(kind={"const": "n"}, zip=STRING)]
    schema = {"$ref": "#/definitions/Root", "definitions": {"Root": {"oneOf": options}}}
    offered = Offered(model_for(name), name, tool("f", schema))
    assert offered.takes(value=1, kind="id")
    assert offered.takes(kind="n", zip="12345")
    assert not any([offered.warnings, offered.takes(kind="n", value=1)])


@pytest.mark.parametrize("name", KINDS)
def test_a_root_may_list_its_values(model_for, name):
    offered = Offered(model_for(name), name, tool("f", {"enum": [{"a": 1, "b": "2"}, {}, None]}))
    assert [offered.takes(a=1, b="2"), offered.takes(), offered.takes(a=1)] == [True, True, False]


@pytest.mark.parametrize("name", KINDS)
def test_unions_tuples_and_maps_keep_their_shapes(model_for, name):
    pair = {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 1, "items": False}
    env = {
        "type": "object",
        "patternProperties": {"^[A-Z]+$": STRING},
        "additionalProperties": False,
    }
    odd = {"type": "object", "properties": {"a:b": {"enum": [[1, "x"], None]}}}
    properties = {"when": {"type": ["string", "integer"]}, "pair": pair, "env": env, "odd": odd}
    properties |= {"id": STRING | {"pattern": "^a$|^b+$"}, "note": STRING | {"nullable": True}}
    offered = Offered(model_for(name), name, tool("f", {"properties": properties}))
    assert offered.takes(when="3 days", pair=["a", 1], env={"HOME": "/"}, id="bb", note=None)
    assert offered.takes(when=3, pair=["a"], odd={"k": [{}]})
    for wrong in ({"pair": []}, {"pair": ["a", 1, 2]}, {"env": {"home": "/"}}, {"id": "ab"}):
        assert not offered.takes(**wrong)
    assert not offered.warnings


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("strict", [False, True])
def test_members_are_counted(model_for, name, strict):
    counted = {"required": ["a"], "minProperties": 2, "maxProperties": 3}
    offered = Offered(model_for(name), name, tool("f", counted, strict=strict))
    taken = [offered.takes(**dict.fromkeys("abcd"[:count], 1)) for count in range(5)]
    assert taken == [False, False, True, True, False]


@pytest.mark.parametrize("name", KINDS[1:])
def test_a_value_may_quote_the_format_s_markers(model_for, name):
    form = CALL_FORMATS[name]
    schema = having(a=STRING, b=STRING | {"minLength": 1})
    offered = Offered(model_for(name), name, tool("f", schema))
    for marker in (form.opening, *form.markers):
        for text in (f"say {marker} and", f"one\n{marker}\ntwo {marker}!", f"ends with {marker}"):
            assert offered.takes(a=text, b=text), text
    # The parser would take this for the value's end.
    assert not offered.takes(a=form.arguments({"a": "x", "b": "y"}), b="z")


@pytest.mark.parametrize("name", KINDS[1:])
def test_a_bare_string_with_a_long_limit_can_be_followed_to_its_end(model_for, name):
    model = model_for(name)
    schema = having(a=STRING | {"minLength": 2, "maxLength": 32767}, b=STRING | {"maxLength": 255})
    assert Offered(model, name, tool("f", schema)).takes(a="<b>é</b>\n", b="x" * 255)
    assert not Offered(model, name, tool("f", schema)).takes(a="ab", b="x" * 256)
    assert not check_tools(model, [SchemaCase("long", schema, [])], name)["invalid_calls"]


@pytest.mark.parametrize("name", KINDS)
def test_a_number_cannot_overflow_a_float(model_for, name):
    offered = Offered(model_for(name), name, tool("f", having(a={"type": "number"}), strict=True))
    assert offered.takes(a=-1.5e300)
    assert offered.takes(a=5e-324)
    assert offered.read(offered.form.write(Call("f", {"a": 1e300})).replace("300", "400"))


def test_a_model_that_ends_too_soon_is_led_to_the_missing_argument(model_for):
    offered = Offered(model_for("qwen3_xml"), "qwen3_xml", tool("f", having(a=STRING, b=STRING)))
    text = offered.form.write(Call("f", {"a": "x"}))
    assert text[: offered.read(text)].endswith(("</parameter>\n<", "</parameter>\n"))


EDITS = r"""
start: "=== Open" LF edit+ "=== Close" LF?
edit: "=== New: " name LF added+ | "=== Edit: " name LF (place | changed)+

name: /(.+)/  // Any line.
added: "+" /(.*)/ LF -> line
place: ("@@" | "@@ " /(.+)/) LF
changed: ("+" | "-"
    | " ") /(.*)/ LF
%import common.LF
"""
SUMS = r"""
?start: term (("+" | "<") term)*
term: NUMBER | "(" start ")" | ESCAPED_STRING | "nil"i | "a".."c" ~ 2
%import common (NUMBER, ESCAPED_STRING, WS)
%ignore WS
"""


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(
    ("syntax", "definition", "good", "bad"),
    [
        (
            "lark",
            EDITS,
            [
                '=== Open\n=== New: a b.py\n+print("\\é\t")\n+\n=== Close\n',
                "=== Open\n=== Edit: a\n@@\n-<b>\n+c\n@@ def\n x\n=== Close",
            ],
            ["=== Open\n=== New: a\nno plus\n=== Close", "=== Open\n=== Close", ""],
        ),
        ("lark", SUMS, ['(1 + ("a\\"b" < NIL))\n+ 2.5', "ab"], ["(1", "1 +", '"a', "a"]),
        ("regex", r'^\d+ "[a-z]"$|none', ['12 "a"', "none"], ["12", "none!"]),
    ],
    ids=["regular", "recursive", "regex"],
)
def test_a_custom_tool_s_input_is_held_to_its_grammar(
    model_for, name, syntax, definition, good, bad
):
    offered = Offered(model_for(name), name, custom(syntax, definition))
    assert not offered.warnings
    assert [text for text in good + bad if offered.takes(input=text)] == good


@pytest.mark.parametrize(
    "given", [custom("regex", "(?=a)"), custom("lark", "start: x"), custom("lark", 'start: ("a"')]
)
def test_a_grammar_that_cannot_be_enforced_leaves_free_text_and_a_warning(model_for, given):
    offered = Offered(model_for("hermes"), "hermes", given)
    assert "'f' is not held to its grammar" in offered.warnings[0]
    assert offered.takes(input="any")
    assert not offered.takes(text="any")


def test_a_custom_tool_with_a_bad_format_is_refused():
    with pytest.raises(RequestError, match='"lark" or "regex"'):
        resolve_tools([custom("gbnf", "a")], None)


def test_tools_that_are_too_large_together_lose_the_largest(model_for):
    large = [tool(f"g{n}", having(a={"enum": [f"{n}" * 200_000, ""]})) for n in range(3)]
    words = [
        tool(f"g{n}", having(a={"enum": [f"{n}{w:0200}" for w in range(900)]})) for n in range(3)
    ]
    for others in (large, words):
        offered = Offered(model_for("hermes"), "hermes", tool("f", having(a=INTEGER)), *others)
        assert all("any arguments" in warning for warning in offered.warnings)
        assert offered.warnings
        assert (offered.takes(a=1), offered.takes(a="")) == (True, False)


def test_the_same_tools_are_relaxed_once(model_for, monkeypatch):
    model = model_for("hermes")
    Offered(model, "hermes", tool("f", BOUNDED))
    monkeypatch.setattr(tool_grammars, "function_arguments", None)
    Offered(model, "hermes", tool("f", json.loads(json.dumps(BOUNDED))))


@pytest.mark.parametrize("name", KINDS)
def test_random_walks_make_only_valid_strict_calls(model_for, name):
    instances = [(True, '{"c": "x", "a": 1}'), (True, '{"d": 1}')]
    cases = [SchemaCase("free", FREE, instances), SchemaCase("bounded", BOUNDED, [])]
    cases.append(SchemaCase("set", having(a={"type": "array", "uniqueItems": True}), []))
    found = check_tools(model_for(name), cases, name)
    assert found["valid_rejected"] == {"an argument that the tool does not list": ["free"]}
    assert (found["relaxed"], found["strict_refused"]) == (["set"], ["set"])
    assert found["walks_finished"] >= 4
    assert not found["invalid_calls"]


@pytest.mark.parametrize(
    "head", ['{"name": "f"', '{"name":"f"', '{\n  "name": "f"', '{"type": "function", "name": "f"']
)
def test_a_call_with_no_marker_is_held_to_its_schema_however_it_opens(model_for, head):
    model, form = model_for("llama3_json"), CALL_FORMATS["llama3_json"]
    parameters = {"properties": {"n": INTEGER}, "required": ["n"]}
    tool_set = resolve_tools([{"function": {"name": "f", "parameters": parameters}}], "auto")
    reply = ReplyFormat(call_format=form, tool_set=tool_set, schemas=tool_set.schemas)
    constraint = tool_grammars.tool_constraint(model, reply).constraint
    read = model.compiler.reader(constraint, (form.opening,))
    good = head + ', "parameters": {"n": 1}}'
    assert read(good) is None
    assert ReplyParser(reply).push(good, "stop")[-1] == Call("f", {"n": 1})
    assert read(head + ', "parameters": {"n": "one"}}') is not None
    assert read(head.replace('"f"', '"Ada"') + ', "born": 1815}') is None
