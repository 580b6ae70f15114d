"""vLLM's `LLM` and its arguments, on the tiny model, against transformers."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from skipstone import ConfigError, RequestError
from skipstone.compat import vllm
from skipstone.compat.vllm import LLM, BeamSearchParams, EngineArgs, SamplingParams, TokensPrompt
from tests.tiny import write_tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=8)
ENDS = list(range(2, 300, 14))  # Many, so that a random model's replies end at many lengths.


@pytest.fixture(scope="module")
def reference(tiny_model):
    return AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)


def continuations(reference, prompt, **options):
    """transformers' replies, without their padding."""
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": [2]} | options
    rows = reference.generate(torch.tensor([prompt]), pad_token_id=2, **options)
    replies = rows[:, len(prompt) :].tolist()
    ends = options["eos_token_id"]
    return [r[: next((at + 1 for at, t in enumerate(r) if t in ends), None)] for r in replies]


def test_outputs_come_in_the_order_of_their_prompts(vllm_llm, reference):
    prompts = ["Hello the apple", {"prompt": "user and"}, TokensPrompt(prompt_token_ids=[9, 80])]
    lengths = [8, 2, 5]
    each = [SamplingParams(temperature=0, max_tokens=length) for length in lengths]
    outputs = vllm_llm.generate(prompts, each, use_tqdm=False)
    assert [output.prompt for output in outputs] == ["Hello the apple", "user and", None]
    for output, length in zip(outputs, lengths, strict=True):
        expected = continuations(reference, output.prompt_token_ids, max_new_tokens=length)
        assert [choice.token_ids for choice in output.outputs] == expected
        assert output.finished


def test_every_spelling_of_one_prompt_gives_one_output(vllm_llm):
    [expected] = vllm_llm.generate("Hello pie", GREEDY)
    ids = expected.prompt_token_ids
    truncating = dataclasses.replace(GREEDY, truncate_prompt_tokens=len(ids))
    for arguments in (
        {"prompts": ids},
        {"prompts": [np.array(ids)]},
        {"prompts": {"prompt_token_ids": ids}},
        {"prompt_token_ids": [ids]},
        {"prompts": ["shown"], "prompt_token_ids": [ids]},
        {"prompts": [[7, 8, *ids]], "sampling_params": truncating},
    ):
        [output] = vllm_llm.generate(**{"sampling_params": GREEDY} | arguments)
        assert (output.prompt_token_ids, output.outputs) == (ids, expected.outputs)
    assert vllm_llm.generate([]) == []


def test_logprobs_are_transformers_in_vllms_shape(vllm_llm, reference):
    params = SamplingParams(seed=1, max_tokens=6, logprobs=3, prompt_logprobs=2, ignore_eos=True)
    [output] = vllm_llm.generate("Hello the apple pie", params)
    [choice] = output.outputs
    tokens = output.prompt_token_ids + choice.token_ids
    expected = reference(torch.tensor([tokens])).logits[0].log_softmax(-1).detach()
    first, *entries = output.prompt_logprobs + choice.logprobs
    assert first is None
    for at, (token, entry) in enumerate(zip(tokens[1:], entries, strict=True)):
        order = expected[at].argsort(descending=True).tolist()
        top = 2 if at + 1 < len(output.prompt_token_ids) else 3
        assert list(entry) == list(dict.fromkeys([token, *order[:top]]))
        for other, logprob in entry.items():
            assert logprob.logprob == pytest.approx(expected[at, other].item(), abs=5e-3)
        assert [entry[other].rank for other in order[:top]] == list(range(1, top + 1))
    assert output.prompt_logprobs[1][tokens[1]].decoded_token == " the"
    chosen = [
        entry[token].logprob for token, entry in zip(tokens[4:], choice.logprobs, strict=True)
    ]
    assert choice.cumulative_logprob == pytest.approx(sum(chosen))


def test_best_of_keeps_the_samples_with_the_highest_sums(vllm_llm):
    fields = {"seed": 3, "stop_token_ids": ENDS, "max_tokens": 30}
    [pool] = vllm_llm.generate("Hello", SamplingParams(n=8, **fields))
    [best] = vllm_llm.generate("Hello", SamplingParams(n=3, best_of=8, **fields))
    by_sum = sorted(pool.outputs, key=lambda c: -c.cumulative_logprob)
    by_mean = sorted(pool.outputs, key=lambda c: -c.cumulative_logprob / len(c.token_ids))
    assert by_sum[:3] != by_mean[:3], "the test should tell the two rules apart"
    assert [c.token_ids for c in best.outputs] == [c.token_ids for c in by_sum[:3]]
    assert [(c.index, c.logprobs) for c in best.outputs] == [(0, None), (1, None), (2, None)]


@pytest.mark.parametrize(("penalty", "stopping"), [(1, False), (0, True), (2, "never")])
def test_the_old_beam_search_is_transformers(vllm_llm, reference, penalty, stopping):
    shared = {"length_penalty": penalty, "early_stopping": stopping}
    params = SamplingParams(
        use_beam_search=True, best_of=4, n=2, temperature=0, stop_token_ids=ENDS, **shared
    )
    [output] = vllm_llm.generate("Hello", params)
    shared |= {"num_beams": 4, "num_return_sequences": 2, "max_new_tokens": 16}
    expected = continuations(reference, output.prompt_token_ids, eos_token_id=ENDS, **shared)
    assert [choice.token_ids for choice in output.outputs] == expected


def test_the_new_beam_search_is_too_and_includes_the_prompt(vllm_llm, reference):
    tokenizer = vllm_llm.get_tokenizer()
    prompts = ["Hello", "the apple"]
    outputs = vllm_llm.beam_search([{"prompt": p} for p in prompts], BeamSearchParams(3, 8))
    for text, output in zip(prompts, outputs, strict=True):
        ids = tokenizer.encode(text)
        expected = continuations(reference, ids, num_beams=3, num_return_sequences=3)
        assert [beam.tokens for beam in output.sequences] == [ids + reply for reply in expected]
        assert [beam.text for beam in output.sequences] == [
            tokenizer.decode(ids + reply) for reply in expected
        ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_generation_prompt": False, "continue_final_message": True},
        {"chat_template": "{{ messages[0].content + end }}", "chat_template_kwargs": {"end": "!"}},
    ],
)
def test_chat_renders_as_transformers_does(vllm_llm, options):
    chats = [
        [{"role": "user", "content": text}, {"role": "assistant", "content": "the"}]
        for text in ("Hello", "apple")
    ]
    theirs = {"add_generation_prompt": True, **options}
    theirs |= theirs.pop("chat_template_kwargs", {})
    texts = vllm_llm.get_tokenizer().apply_chat_template(chats, tokenize=False, **theirs)
    outputs = vllm_llm.chat(chats, GREEDY, **options)
    assert [output.prompt for output in outputs] == texts
    assert [o.outputs for o in outputs] == [o.outputs for o in vllm_llm.generate(texts, GREEDY)]
    assert vllm_llm.chat(chats[1], GREEDY, **options)[0].outputs == outputs[1].outputs


PAIR = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"choice": ["ebb", "flood"]}, "ebb|flood"),
        ({"regex": r"\d{3}-\d"}, r"\d{3}-\d"),
        ({"grammar": 'root ::= "tide " [0-9]'}, r"tide \d"),
        ({"json": PAIR, "disable_any_whitespace": True}, r'\{"ok": (true|false)\}'),
        ({"json": json.dumps(PAIR), "whitespace_pattern": ""}, r'\{"ok":(true|false)\}'),
        ({"json_object": True}, r'(?s)\{(\}|".*)'),
    ],
)
def test_structured_outputs_hold_in_both_spellings(vllm_llm, fields, pattern):
    spellings = [
        SamplingParams(seed=1, max_tokens=30, **{name: kind(**fields)})
        for name, kind in (
            ("structured_outputs", vllm.StructuredOutputsParams),
            ("guided_decoding", vllm.GuidedDecodingParams),
        )
    ]
    new, old = vllm_llm.generate(["Hello"] * 2, spellings)
    assert re.fullmatch(pattern, new.outputs[0].text)
    assert new.outputs == old.outputs
    assert new.prompt_token_ids == vllm_llm.get_tokenizer().encode("Hello")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "json_object": True}, "exactly one"),
        ({"json": PAIR, "json_object": True}, "not both"),
        ({"structural_tag": "{}"}, "`structural_tag`"),
    ],
)
def test_structured_outputs_that_cannot_hold_are_refused(vllm_llm, fields, message):
    params = SamplingParams(structured_outputs=vllm.StructuredOutputsParams(**fields))
    with pytest.raises(RequestError, match=message):
        vllm_llm.generate("Hello", params)


def test_chat_shows_the_model_its_tools(vllm_llm):
    tool = {"type": "function", "function": {"name": "get_tide"}}
    params = SamplingParams(max_tokens=1)
    [output] = vllm_llm.chat([{"role": "user", "content": "Hello"}], params, tools=[tool])
    assert "get_tide" in output.prompt


def test_a_cached_prefix_is_counted_unless_the_salt_differs(vllm_llm):
    prompts = [{"prompt": " apple" * 70, "cache_salt": salt} for salt in "aab"]
    cached = [vllm_llm.generate(prompt, GREEDY)[0].num_cached_tokens for prompt in prompts]
    assert [count > 0 for count in cached] == [False, True, False]


def test_a_bad_item_is_named_before_any_work(vllm_llm, monkeypatch):
    monkeypatch.setattr(vllm_llm._model, "submit", lambda _: pytest.fail("A request started."))
    with pytest.raises(RequestError, match="In item 1: The prompt has no tokens"):
        vllm_llm.generate(["Hello", ""])
    with pytest.raises(RequestError, match="1 items for 2 prompts"):
        vllm_llm.generate(["a", "b"], [GREEDY])


def test_the_engines_seed_makes_a_run_repeatable_but_not_its_requests_alike(tiny_model):
    def sample(**arguments):
        outputs = LLM(tiny_model, **arguments).generate(["Hello"] * 2)
        return [output.outputs[0].token_ids for output in outputs]

    first = sample()
    assert first[0] != first[1]
    assert first == sample(seed=0) != sample(seed=1)


def test_the_models_settings_apply_only_without_sampling_params(tmp_path):
    folder = write_tiny_model(tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))

    def distinct(llm, params=None):
        return len({tuple(o.outputs[0].token_ids) for o in llm.generate(["Hello"] * 3, params)})

    llm = LLM(folder)
    assert (distinct(llm), distinct(llm, SamplingParams())) == (1, 3)
    assert distinct(LLM(folder, generation_config="vllm")) == 3


@pytest.mark.parametrize(
    ("arguments", "quantization", "caches"),
    [
        ({}, "q8", True),
        ({"dtype": torch.bfloat16, "enable_prefix_caching": False}, "q8", False),
        ({"dtype": "float32"}, "none", True),
        ({"quantization": "fp8"}, "q8", True),
        ({"dtype": "half", "quantization": "none"}, "none", True),
    ],
)
def test_engine_arguments_take_effect(tiny_model, arguments, quantization, caches):
    llm = LLM(tiny_model, max_model_len=128, **arguments)
    _, again = (llm.generate([5] * 100, GREEDY)[0] for _ in range(2))
    llm.llm_engine.shutdown()
    assert (llm._model.info.quantization, again.num_cached_tokens > 0) == (quantization, caches)
    assert llm.llm_engine.model_config.max_model_len == 128


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"dtype": torch.bfloat16}, {"quantization": None}),  # So that the back end chooses.
        ({"backend": "torch", "device": "mps"}, {"backend": "torch", "device": "mps"}),
        ({"trust_remote_code": True}, {"trust_remote_code": True}),
        ({"speculative_config": {"method": "eagle3", "model": "a/b"}}, {"speculate": "a/b"}),
        ({"revision": "v2"}, {"model": "owner/name@v2"}),
        ({"kv_cache_memory_bytes": 9}, {"kv_cache_bytes": 9}),
        ({"max_model_len": -1, "max_num_seqs": 3}, {"max_model_len": None, "max_num_seqs": 3}),
    ],
)
def test_the_other_engine_arguments_reach_the_loader(tiny_model, monkeypatch, arguments, expected):
    def load_model(model, **options):
        raise LookupError({"model": model, **options})

    monkeypatch.setattr("skipstone.backends.forecast.fetch_model", lambda *_: tiny_model)
    monkeypatch.setattr("skipstone.compat.vllm._args.load_model", load_model)
    with pytest.raises(LookupError) as raised:
        LLM(**dataclasses.asdict(EngineArgs("owner/name", **arguments)))
    assert raised.value.args[0].items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tensor_parallel_size", 2),
        ("max_lora_rank", 0),
        ("quantization", "bitsandbytes"),
        ("dtype", "int8"),
        ("kv_cache_dtype", "fp8"),
        ("tokenizer", "other/model"),
        ("speculative_config", {"method": "medusa"}),
        ("seed", "1"),
        ("hf_overrides", {"rope_theta": 1}),
        ("max_model_len", 0),
    ],
)
def test_an_engine_argument_that_cannot_be_honoured_is_named(tiny_model, name, value):
    with pytest.raises(ConfigError, match=f"`{name}"):
        LLM(tiny_model, **{name: value})


def test_a_misspelt_field_is_never_dropped():
    with pytest.raises(ValueError, match=r"no `temprature`.*use `temperature`"):
        SamplingParams(temprature=0)
    with pytest.raises(AttributeError):
        SamplingParams().max_new_tokens = 5


def test_sampling_params_are_copied_as_in_vllm():
    params = SamplingParams.from_optional(temperature=None, max_tokens=None, stop=["a"])
    assert params == SamplingParams(max_tokens=None, stop=["a"])
    params.clone().stop.append("b")
    assert params.stop == ["a"]
