"""vLLM's two engines, on the fake back end."""

import asyncio

import pytest

from skipstone import EngineError, RequestError
from skipstone.compat.vllm import LoRARequest, RequestOutputKind, SamplingParams
from tests.fake_backend import END


def forcing(letter, max_tokens, **fields):
    return SamplingParams(
        temperature=0, logit_bias={ord(letter): 100}, max_tokens=max_tokens, **fields
    )


def drain(engine):
    outputs = []
    while engine.has_unfinished_requests():
        step = engine.step()
        assert len({id(output.prompt_token_ids) for output in step}) == len(step)
        outputs += step
    return outputs


def texts(outputs, request_id):
    return [output.outputs[0].text for output in outputs if output.request_id == request_id]


def test_each_step_adds_one_token_and_earlier_outputs_stay_as_they_were(fake_vllm):
    engine, _ = fake_vllm()
    engine.add_request("a b/#1", "one", forcing("x", 3))
    engine.add_request("", {"prompt_token_ids": [5, 6]}, forcing("y", 2))
    assert engine.get_num_unfinished_requests() == 2
    outputs = drain(engine)
    assert texts(outputs, "a b/#1") == ["x", "xx", "xxx"]
    assert [
        (o.prompt, o.outputs[0].token_ids, o.finished) for o in outputs if not o.request_id
    ] == [
        (None, [121], False),
        (None, [121, 121], True),
    ]
    assert engine.step() == []


def test_a_reply_keeps_its_leading_newline_and_foreign_stop_ids_are_harmless(fake_vllm):
    engine, _ = fake_vllm(script=[*b"\nHi", END])
    engine.add_request("1", inputs="?", params=SamplingParams(stop_token_ids=[151329]))
    [choice] = drain(engine)[-1].outputs
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("\nHi", "stop", None)
    assert choice.token_ids == [*b"\nHi", END]


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "cd"}, "ab", "cd"),
        ({"stop": ["cd"], "include_stop_str_in_output": True}, "abcd", "cd"),
        ({"stop_token_ids": [ord("c")]}, "ab", ord("c")),
        ({"stop": "cd", "detokenize": False}, "", "cd"),
    ],
)
def test_the_stop_reason_is_the_string_or_the_id(fake_vllm, fields, text, reason):
    engine, _ = fake_vllm(script=b"abcdef")
    engine.add_request("1", "?", SamplingParams(**fields))
    [choice] = drain(engine)[-1].outputs
    assert (choice.text, choice.stop_reason) == (text, reason)


def test_every_output_kind_tells_the_same_story(fake_vllm):
    engine, _ = fake_vllm()
    for kind in RequestOutputKind:
        params = SamplingParams(n=3, seed=4, logprobs=2, max_tokens=9, output_kind=kind)
        engine.add_request(kind.name, "go", params)
    outputs = drain(engine)
    cumulative, deltas, [final] = (
        [output for output in outputs if output.request_id == kind.name]
        for kind in RequestOutputKind
    )
    assert cumulative[-1].outputs == final.outputs
    assert all([choice.index for choice in output.outputs] == [0, 1, 2] for output in cumulative)
    for whole in final.outputs:
        parts = [part for output in deltas for part in output.outputs if part.index == whole.index]
        assert "".join(part.text for part in parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [entry for part in parts for entry in part.logprobs] == whole.logprobs
        assert [part.finish_reason for part in parts] == [None] * 8 + ["length"]


def test_a_request_that_is_silent_holds_no_other_back(fake_vllm):
    engine, backend = fake_vllm()
    backend.hold()
    engine.add_request("beams", "b", SamplingParams(use_beam_search=True, best_of=2, temperature=0))
    engine.add_request("plain", "p", forcing("x", 16))
    backend.release(3)
    assert [output.request_id for output in engine.step()] == ["plain"]
    backend.release()
    assert len(texts(drain(engine), "beams")) == 1


def test_aborting_takes_one_id_or_many_and_ids_may_repeat(fake_vllm):
    engine, _ = fake_vllm()
    for request_id in ("ab", "a", "b", "c", "c"):
        engine.add_request(request_id, "go", forcing("x", 5))
    engine.abort_request("ab")
    assert engine.get_num_unfinished_requests() == 4
    engine.step()
    engine.abort_request(["a", "c", "unknown"])
    outputs = drain(engine)
    assert {output.request_id for output in outputs} == {"b"}
    assert outputs[-1].outputs[0].text == "xxxxx"


def test_a_reply_longer_than_the_engine_may_run_ahead_is_whole(fake_vllm):
    engine, backend = fake_vllm(max_model_len=1024)
    engine.add_request("1", "go", forcing("x", 600))
    backend.wait_for_pass(256)
    assert texts(drain(engine), "1")[-1] == "x" * 600


def test_a_failed_request_is_raised_once_and_costs_the_others_nothing(fake_vllm):
    engine, backend = fake_vllm()
    backend.poison = ord("!")
    engine.add_request("good", "go", forcing("x", 4))
    engine.add_request("bad", "!", forcing("x", 4))
    outputs, errors = [], []
    while engine.has_unfinished_requests():
        try:
            outputs += engine.step()
        except EngineError as error:
            errors.append(str(error))
    assert texts(outputs, "good") == ["x", "xx", "xxx", "xxxx"]
    assert [error.partition(":")[0] for error in errors] == ["Request 'bad'"]


@pytest.mark.parametrize(
    ("arguments", "param"),
    [
        ({"lora_request": LoRARequest("name", 1, "path")}, "lora_request"),
        ({"inputs": "twice"}, "prompt"),
        ({"request_id": 1}, "request_id"),
        ({"prompt": {"prompt": "a", "multi_modal_data": {"image": 1}}}, "multi_modal_data"),
        ({"prompt": {}}, "prompt"),
        ({"prompt": 3}, "prompt"),
        ({"params": {"n": 1}}, "params"),
        ({"params": SamplingParams(logits_processors=[max])}, "logits_processors"),
        ({"params": SamplingParams(length_penalty=2)}, "length_penalty"),
        ({"params": SamplingParams(early_stopping=True)}, "early_stopping"),
        ({"params": SamplingParams(use_beam_search=True, best_of=2)}, "temperature"),
        ({"params": SamplingParams(n=3, best_of=2)}, "best_of"),
        ({"params": SamplingParams(logprobs=-1)}, "logprobs"),
        ({"params": SamplingParams(output_kind=1)}, "output_kind"),
        ({"params": SamplingParams(truncate_prompt_tokens=0)}, "truncate_prompt_tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fake_vllm, arguments, param):
    engine, _ = fake_vllm()
    fine = {"request_id": "1", "prompt": "go", "params": SamplingParams(), "lora_request": None}
    with pytest.raises(RequestError) as raised:
        engine.add_request(**fine | arguments)
    assert raised.value.param == param
    assert not engine.has_unfinished_requests()
    engine.add_request(**fine)


async def read(engine, *arguments):
    return [output async for output in engine.generate(*arguments)]


def test_the_async_engine_serves_many_tasks_on_one_loop_after_another(fake_vllm):
    engine, _ = fake_vllm(asynchronous=True)

    async def both():
        return await asyncio.gather(*(read(engine, "go", forcing(c, 2), "same") for c in "xy"))

    for _ in range(2):
        assert [texts(each, "same") for each in asyncio.run(both())] == [["x", "xx"], ["y", "yy"]]


@pytest.mark.parametrize("tokens", [0, 2])
def test_an_aborted_request_ends_with_one_last_output(fake_vllm, tokens):
    engine, backend = fake_vllm(asynchronous=True)
    backend.release(tokens)

    async def main():
        outputs = engine.generate("go", forcing("x", 100), "1")
        for _ in range(tokens):
            await anext(outputs)
        last = asyncio.ensure_future(anext(outputs))
        await asyncio.sleep(0)
        await engine.abort("1")
        return await last, [output async for output in outputs]

    last, rest = asyncio.run(main())
    assert (last.finished, last.outputs[0].finish_reason, rest) == (True, "abort", [])
    assert last.outputs[0].text == "x" * tokens


def test_closing_the_iterator_cancels_the_request(fake_vllm):
    engine, backend = fake_vllm(asynchronous=True)
    backend.release(1)

    async def main():
        outputs = engine.generate("go", forcing("x", 200), "1")
        await anext(outputs)
        await outputs.aclose()
        backend.release()
        await read(engine, "go", forcing("y", 20), "2")

    asyncio.run(main())
    assert sum(ord("x") in span.tokens for spans in backend.passes for span in spans) <= 1


def test_health_fails_after_shutdown(fake_vllm):
    engine, backend = fake_vllm(asynchronous=True)
    asyncio.run(engine.check_health())
    engine.shutdown()
    assert backend.closed
    with pytest.raises(EngineError):
        asyncio.run(engine.check_health())
