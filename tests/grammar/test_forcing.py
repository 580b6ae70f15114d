"""Fast-forward, healing, the grammar's own attributes, captures, usage and traces."""

import json
import math
import threading
from statistics import fmean

import pytest

from skipstone import Constraint, Usage
from skipstone.grammar.parsers import MatcherParser
from tests.fake_backend import END
from tests.grammar.pieces import PIECES, PROMPT, driver, run

FLAG = {
    "type": "object",
    "properties": {"name": {"type": "boolean"}},
    "required": ["name"],
    "additionalProperties": False,
}


def lark(grammar):
    return Constraint(grammar=grammar)


@pytest.mark.parametrize(("options", "passes"), [({}, 1), ({"logprobs": 0}, 2)])
def test_forced_tokens_cost_no_pass_of_their_own(options, passes):
    engine = driver('{"name": false}')
    done = engine.run(PROMPT, constraint=Constraint(json=FLAG), **options)
    assert (done.text, done.choices[0].finish_reason) == ('{"name": false}', "stop")
    assert len(engine.backend.passes) == done.usage.forward_passes == passes
    assert done.usage.ff_tokens == done.usage.completion_tokens - passes
    assert options or engine.backend.head_rows == [1]


def test_without_fast_forward_each_token_takes_a_pass():
    engine = driver('{"name": false}')
    usage = engine.run(PROMPT, constraint=Constraint(json=FLAG), fast_forward=False).usage
    assert len(engine.backend.passes) == usage.forward_passes == usage.completion_tokens == 10
    assert usage.ff_tokens == 0


def test_forced_tokens_are_scored_as_a_prompt_would_be():
    choice = run(constraint=Constraint(json=FLAG), logprobs=2).choices[0]
    echoed = driver().run([*PROMPT, *choice.token_ids], prompt_logprobs=2, max_tokens=0)
    assert choice.logprobs == echoed.prompt_logprobs[len(PROMPT) :]


def test_a_draft_and_what_it_forces_share_one_pass():
    engine = driver("1-----2-----1-----2!", drafter=lambda _: PIECES.encode("2-----1-----2"))
    done = engine.run(PROMPT, constraint=Constraint(regex="([12]-----){3}[12]!"), trace=0)
    assert done.text == "1-----2-----1-----2!"
    assert len(engine.backend.passes[1][0].tokens) == 18
    drawn = [t.origin for t in done.choices[0].trace if t.data.isdigit()]
    assert drawn == ["generated", "drafted", "drafted", "generated"]
    assert done.usage.cached_output_tokens == 2


@pytest.mark.parametrize(("wanted", "passes"), [("3--a4", 2), ("3--ab", 2), ("3--ax4", 3)])
def test_a_last_forced_token_that_was_held_back_rides_as_a_guess(wanted, passes):
    done = run(wanted, constraint=Constraint(regex="[34]--a(b|x?[34])"))
    assert (done.text, done.usage.forward_passes) == (wanted, passes)


def test_a_draft_that_the_grammar_forbids_costs_no_row():
    engine = driver(drafter=lambda _: list(b"xyz"))
    engine.run(PROMPT, constraint=Constraint(regex="[3-9]{5}"))
    assert [len(spans[0].tokens) for spans in engine.backend.passes[1:]] == [1] * 4


def test_masks_are_computed_while_the_pass_runs(monkeypatch):
    masked, mask = threading.Event(), MatcherParser.mask
    monkeypatch.setattr(MatcherParser, "mask", lambda self: (mask(self), masked.set())[0])
    engine = driver()
    forward = engine.backend.forward
    engine.backend.forward = lambda *args: masked.wait(20) and forward(*args)
    assert engine.run(PROMPT, constraint=Constraint(regex="[3-9]")).text.isdigit()


def test_no_chunk_holds_part_of_a_character():
    engine = driver()
    engine.run(PROMPT, constraint=Constraint(regex="🦊語🦉"))
    assert [delta.text for delta in engine.deltas["0"] if delta.text] == ["🦊", "語", "🦉"]


def test_a_model_that_loves_spaces_still_closes_its_object():
    done = run(constraint=Constraint(json=FLAG), logit_bias={32: 100, 10: 100}, max_tokens=300)
    assert done.choices[0].finish_reason == "stop"
    assert isinstance(json.loads(done.text)["name"], bool)


@pytest.mark.parametrize("options", [{}, {"logprobs": 0}, {"fast_forward": False}])
def test_only_a_whole_text_finishes_with_stop(options):
    whole = run(constraint=Constraint(json=FLAG)).choices[0].token_ids
    for most in range(len(whole) + 1):
        cut = run(constraint=Constraint(json=FLAG), max_tokens=most, **options).choices[0]
        assert cut.token_ids == whole[:most]
        assert cut.finish_reason == ("stop" if most == len(whole) else "length")


def test_a_stop_string_cuts_a_forced_run():
    choice = run(constraint=Constraint(regex="one two three"), stop="two").choices[0]
    assert (choice.text, choice.stop_reason) == ("one ", "two")


def test_the_model_ends_a_text_only_where_the_grammar_may():
    assert run("333", constraint=Constraint(regex="[34]+")).choices[0].token_ids[-1] == END
    assert len(run("333", constraint=Constraint(regex="[34]{5,}")).text) == 5
    assert len(run("333", constraint=Constraint(regex="[34]+"), min_tokens=6).text) == 6
    assert len(run("333", constraint=Constraint(regex="[34]{1,8}"), ignore_eos=True).text) == 8


def test_the_constraint_outranks_the_other_masks():
    options = {"constraint": Constraint(regex="[xy]{4}[34]"), "allowed_token_ids": list(b"yz")}
    assert run(**options).text[:-1] == "yyyy"


@pytest.mark.parametrize("grammar", [r"start: /\/\/[xy]/", r"start[capture]: /\/\/[xy]/"])
def test_the_end_of_a_text_prompt_is_healed(grammar):
    healed = run(constraint=lark(grammar), heal=True)
    assert healed.prompt_token_ids == tuple(PROMPT[:-1])
    assert PIECES.token_bytes(healed.choices[0].token_ids[0]) == b"://"
    assert healed.text[:-1] == "//"
    assert run(constraint=lark(grammar)).prompt_token_ids == tuple(PROMPT)


def test_a_prompt_that_no_longer_token_could_end_is_left_alone():
    assert run(constraint=Constraint(regex="[xy]"), heal=True).prompt_token_ids == tuple(PROMPT)


@pytest.mark.parametrize(
    ("stop", "wanted", "kept"),
    [("END!", "x EN y END!", "x EN y "), (".", "xa.", "xa"), ("c.", "abc.", "ab"), (".", ".", "")],
)
def test_a_grammars_stop_is_never_streamed_and_the_model_forgets_it(stop, wanted, kept):
    engine = driver(wanted)
    done = engine.run(PROMPT, constraint=lark(f'start: a "|" /[34]/\na[stop="{stop}"]: /[^|]*/'))
    assert done.text[:-1] == kept + "|"
    assert PIECES.decode(done.choices[0].token_ids) == done.text
    assert done.usage.output_tokens > done.usage.completion_tokens


def test_a_reply_cut_in_what_might_be_a_stop_gets_that_text():
    assert run("xEND!", constraint=lark('start[stop="END!"]: /.*/'), max_tokens=2).text == "xEN"


def test_the_end_token_can_end_one_rule_and_stays_out_of_the_reply():
    choice = run("xy", constraint=lark('start: a "|"\na[stop=""]: /[a-z]*/')).choices[0]
    assert choice.token_ids == tuple(b"xy|")


def test_a_rule_keeps_to_its_own_max_tokens():
    grammar = 'start: a "|" b\na[max_tokens=3]: /x*/\nb[max_tokens=2]: /y*/'
    assert run(["x" * 9, "xxx|" + "y" * 9], constraint=lark(grammar)).text == "xxx|yy"


def test_each_rule_has_its_own_temperature():
    grammar = 'start: /[d-h]/ "|" hot "|" cold\nhot[temperature=9]: /[d-h]{6}/\n'
    grammar += "cold[temperature=0]: /[d-h]/"
    engine, seen = driver(), []
    sample = engine.backend.sampler.sample
    engine.backend.sampler.sample = lambda logits, draws: (
        seen.extend(draw.rule.temperature for draw in draws) or sample(logits, draws)
    )
    engine.run(PROMPT, constraint=lark(grammar), temperature=0.5)
    assert seen == pytest.approx([0.5, *[9] * 6, 0], abs=1e-6)


def test_captures_overwrite_or_append_and_sum_their_tokens_logprobs():
    grammar = """
    start: one "=" one ":" (item ",")+ "."
    one[capture]: /[x-z]+/
    item[capture="__LIST_APPEND:items"]: /[3-9]+/
    """
    choice = run("x=zy:33,4,33,.", constraint=lark(grammar), logprobs=0).choices[0]
    scores = [entry.logprob for entry in choice.logprobs]
    assert choice.captures["one"].text == "zy"
    assert choice.captures["one"].logprob == pytest.approx(sum(scores[2:4]))
    assert [(item.data, item.logprob) for item in choice.captures["items"]] == [
        (b"33", pytest.approx(sum(scores[5:7]))),
        (b"4", pytest.approx(scores[8])),
        (b"33", pytest.approx(sum(scores[10:12]))),
    ]
    assert run("x=zy:3,.", constraint=lark(grammar)).choices[0].captures["one"].logprob is None


def test_a_capture_that_ends_the_text_is_reported():
    for rule in ("/[x-z]+/", '"xy"'):
        captures = run("xy", constraint=lark(f"start[capture]: {rule}")).choices[0].captures
        assert captures["start"].text == "xy"


def test_a_trace_gives_each_tokens_origin_and_marks_masked_alternatives():
    engine = driver("<x.", page_size=2)
    options = {"constraint": lark('start: "<" a ">>"\na[stop="."]: /[x-z]*/'), "trace": 20}
    engine.run(PROMPT, **options)
    done = engine.run(PROMPT, **options, logprobs=1)
    trace, logprobs = done.choices[0].trace, done.choices[0].logprobs
    assert [t.origin for t in trace[: len(PROMPT)]] == ["cached"] * 5 + ["input"]
    reply = trace[len(PROMPT) :]
    assert [(t.data, t.origin) for t in reply] == [
        (b"<", "forced"),
        (b"x", "generated"),
        (b".", "backtracked"),
        (b">", "forced"),
        (b">", "forced"),
    ]
    assert reply[1].prob == math.exp(logprobs[1].logprob)
    assert (len(reply[1].top), len(logprobs[1].top)) == (20, 1)
    assert all(other.masked == (other.data != b"<") for other in reply[0].top)
    assert all(t.latency_ms > 0 for t in reply)


def test_a_free_reply_can_be_traced_and_stays_the_same():
    traced, free = run(trace=2, max_tokens=9), run(max_tokens=9)
    reply = traced.choices[0].trace[len(PROMPT) :]
    assert tuple(t.token_id for t in reply) == free.choices[0].token_ids
    assert not any(other.masked for t in reply for other in t.top)
    assert (free.usage.forward_passes, free.usage.ff_tokens) == (9, None)


def test_best_of_ranks_constrained_replies():
    options = {"constraint": Constraint(regex="[d-z]{3}--"), "temperature": 1, "seed": 1}
    each = run(**options, n=4, logprobs=0).choices
    best = max(each, key=lambda choice: fmean(entry.logprob for entry in choice.logprobs))
    assert run(**options, best_of=4).text == best.text


def test_usages_add_up():
    def usage(**fields):
        times = {"queue_s": 1, "prefill_s": 1, "decode_s": 1, "round_trips": 1}
        return Usage(prompt_tokens=5, cached_tokens=2, completion_tokens=4, **times, **fields)

    a = usage(forward_passes=4, total_latency_ms=8, ttft_ms=1, ttfm_ms=1, mask_times_ms=(1,))
    b = usage(forward_passes=1, cached_output_tokens=1, ff_tokens=2, ttft_ms=3, mask_times_ms=(2,))
    both = a + b
    assert (both.input_tokens, both.cached_input_tokens, both.round_trips) == (10, 4, 2)
    assert (both.output_tokens, both.token_savings, both.avg_latency_ms) == (8, 0.25, 1)
    assert (both.ttft_ms, both.ttfm_ms, both.mask_times_ms) == (3, 0, (1, 2))
    assert ((a + a).ff_tokens, a.token_savings) == (None, None)
    assert (usage(ff_tokens=0).token_savings, usage().avg_latency_ms) == (0, 0)


def test_each_sampled_token_has_its_mask_times():
    usage = run(constraint=Constraint(regex="[3-9]{4}--")).usage
    assert len(usage.mask_times_ms) == len(usage.mask_overheads_ms) == 4
    assert 0 < usage.ttfm_ms <= usage.total_latency_ms
