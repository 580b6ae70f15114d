"""Fast-forward, scoring, drafts, batch mates and preemption change speed, and never an answer."""

import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest

from skipstone import LLM, Constraint, Steps
from skipstone.types import ReasoningMarkers, ReplyMarkers
from tests.grammar.pieces import PIECES, PROMPT, driver

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "a rather long key that is forced over more than one pass when scored": {"type": "boolean"},
        "tags": {"type": "array", "items": {"enum": ["abc", "ab", 12]}, "maxItems": 3},
    },
    "additionalProperties": False,
    "minProperties": 3,
}
SCHEMA["required"] = list(SCHEMA["properties"])
STOPS = """
start: "Q" first " and " (item ";"){2} last
first[capture, stop="c."]: /[abc.]*/
item[capture="__LIST_APPEND:items", temperature=2]: /[12]{1,3}/
last[capture, max_tokens=3, temperature=0]: /[a-e]+/
"""
THINK = ReasoningMarkers(
    opening="<t>",
    closing="</t>",
    opened=True,
    budget=5,
    endings=tuple(tuple(PIECES.encode("</t>"[begun:])) for begun in range(4)),
)
LETTERS = PIECES.encode("abc") + PIECES.encode("ab") + PIECES.encode("bc") + list(b"abc.")
KINDS = [
    {},
    {"constraint": Constraint(json=SCHEMA)},
    {"constraint": Constraint(json=SCHEMA), "markers": ReplyMarkers(thinking=THINK)},
    {"constraint": Constraint(regex=r"(abc|name=true|a\.){2,9}END"), "heal": True},
    {"constraint": Constraint(regex=r"(abc|name=true|a\.){2,9}END"), "stop": ["e=t"]},
    {"constraint": Constraint(choice=["wait", "wait, no", "🦊"])},
    {"constraint": Constraint(grammar=STOPS)},
    {"constraint": Constraint(grammar=STOPS), "heal": True, "steps": Steps(lambda _: "", every=2)},
    {"constraint": Constraint(regex="=[12]{2}=", trigger="ab"), "allowed_token_ids": LETTERS},
    {"steps": Steps(lambda c: f"[{c.step}]", triggers=["bca", "."]), "allowed_token_ids": LETTERS},
    {
        "constraint": Constraint(regex=r"([abc]{1,5}, then )*"),
        "steps": Steps(lambda c: c.trigger and "c", every=3, triggers=["ab"]),
    },
]


def some_request(rng):
    options = {
        "max_tokens": rng.choice([1, 2, 7, 40, 200, 200]),
        "temperature": rng.choice([0, 1.5]),
        "seed": rng.randrange(99),
        "n": rng.choice([1, 1, 3]),
        "repetition_penalty": rng.choice([1, 1.3]),
        **rng.choice(KINDS),
    }
    return PIECES.encode("x" * rng.randrange(1, 40) + rng.choice(["a", "n", "!"])), options


def plain(completion):
    def texts(captures):
        return [c.data for c in captures] if isinstance(captures, list) else captures.data

    return [
        (c.text, c.token_ids, c.finish_reason, {k: texts(v) for k, v in c.captures.items()})
        for c in completion.choices
    ]


@pytest.mark.parametrize("seed", range(24))
def test_a_crowded_engine_gives_the_answers_of_one_token_a_pass(seed):
    rng = random.Random(seed)
    requests = [some_request(rng) for _ in range(6)]
    expected = [
        driver(prefix_cache=False).run(prompt, **options, fast_forward=False, logprobs=2)
        for prompt, options in requests
    ]
    answers = [[*e.prompt_token_ids, *c.token_ids] for e in expected for c in e.choices]

    def drafter(tokens):
        known = [a[len(tokens) :] for a in answers if a[: len(tokens)] == list(tokens)]
        guess = rng.choice(known)[: rng.randrange(12)] if known else []
        return guess + [rng.randrange(PIECES.vocab_size)] * rng.randrange(2)

    crowded = driver(
        drafter=drafter if seed % 2 else None,
        max_rows=rng.choice([3, 128]),
        max_model_len=256,
        kv_tokens=rng.choice([256, 4096]),
        page_size=rng.choice([4, 32]),
    )
    ids = []
    for prompt, options in requests:
        extra = {"logprobs": rng.choice([None, 2]), "trace": rng.choice([None, None, 4])}
        ids.append(crowded.add(prompt, **options, **extra, fast_forward=rng.random() < 0.8))
        for _ in range(rng.randrange(6)):
            crowded.step()
            crowded.engine.pause(victim := rng.choice(ids), True)
            if rng.random() < 0.5:
                crowded.answer_calls()
            crowded.engine.pause(victim, False)
            crowded.backend.state.check()
    crowded.finish()
    for request_id, slow in zip(ids, expected, strict=True):
        fast = crowded.result(request_id)
        assert plain(fast) == plain(slow)
        assert fast.usage.output_tokens == slow.usage.output_tokens
        if fast.choices[0].logprobs is not None:
            assert [replace(choice, trace=None) for choice in fast.choices] == list(slow.choices)


DEAD_END = Constraint(grammar='start: /[xy]/ /[bc]/ ("a" dead | "c")\ndead: dead')


@pytest.mark.parametrize(
    ("text", "stop", "expected"), [("xbc", (), "xbc"), ("xba", "b", "x"), ("xba", (), None)]
)
def test_a_dead_end_in_a_draft_fails_only_a_reply_that_gets_there(text, stop, expected):
    for drafter in (None, lambda tokens: list(b"ba") if tokens[-1] == ord("x") else []):
        engine = driver(text, drafter=drafter)
        request_id = engine.add(PROMPT, constraint=DEAD_END, stop=stop)
        engine.finish()
        assert (None if engine.failures else engine.result(request_id).text) == expected


def test_choices_share_the_trace_of_their_prompt():
    first, second = driver().run(PROMPT, n=2, trace=0, max_tokens=1).choices
    assert [line.token_id for line in second.trace] == [*PROMPT, *second.token_ids]
    assert first.trace[0] is second.trace[0]


@pytest.mark.parametrize("seed", range(10))
def test_a_model_of_noise_still_meets_its_constraint(seed):
    def reply(constraint):
        choice = driver().run([65], constraint=constraint, temperature=1, seed=seed).choices[0]
        assert choice.finish_reason == "stop"
        return choice.text

    jsonschema.validate(json.loads(reply(Constraint(json=SCHEMA))), SCHEMA)
    assert re.fullmatch(r"[0-9]{3}-(ab|abc)", reply(Constraint(regex=r"\d{3}-(ab|abc)")))
    assert reply(Constraint(choice=['a"b', "ab\n", "", "é\x7f"])) in ['a"b', "ab\n", "", "é\x7f"]
    assert re.fullmatch(r"\(*x\)*", reply(Constraint(grammar='start: "(" start ")" | "x"')))
    assert re.fullmatch(r"[ab]{2}!", reply(Constraint(grammar='root ::= x x "!"\nx ::= [ab]')))


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"temperature": 0.9, "seed": 3}])
def test_the_native_core_gives_the_same_bits(tiny_model, sampling):
    options = {"constraint": Constraint(json=SCHEMA), "max_tokens": 150, **sampling}
    with LLM(tiny_model, progress=False) as llm:
        slow = llm.generate("Hi", **options, fast_forward=False, logprobs=3)
        free = llm.generate("Ho", max_tokens=30, **sampling)
        streams = [
            llm.stream("Hi", **options),
            llm.stream("Ho", max_tokens=30, **sampling),
            llm.stream("Hi", **options, logprobs=3),
        ]
        bare, beside, scored = (stream.result() for stream in streams)
    assert scored.choices == slow.choices
    assert plain(bare) == plain(slow)
    assert beside.choices == free.choices
    assert bare.usage.forward_passes < slow.usage.forward_passes / 2
