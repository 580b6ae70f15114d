"""Beam search against transformers', on the checkpoint's own weights."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

import skipstone

PENALTIES_AND_STOPPING = list(itertools.product([-0.5, 0, 1, 2], [False, True, "never"]))


def load(folder):
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with skipstone.LLM(folder, quantization="none", kv_cache_tokens=2048, progress=False) as llm:
        yield llm, reference


@pytest.fixture(scope="module")
def tiny(tiny_model):
    yield from load(tiny_model)


@pytest.fixture(scope="module")
def smol(smol_135m):
    yield from load(smol_135m)


def compare(models, text, width, max_tokens, ends=(2,), ours=None, theirs=None, **shared):
    """Check that all the beams agree, in order, and give them."""
    llm, reference = models
    prompt = llm.tokenize(text)
    rows = reference.generate(
        torch.tensor([prompt]),
        do_sample=False,
        num_beams=width,
        num_return_sequences=width,
        max_new_tokens=max_tokens,
        eos_token_id=list(ends),
        pad_token_id=ends[0],
        **shared,
        **theirs or {},
    )
    expected = []
    for row in rows[:, len(prompt) :].tolist():
        end = next((at for at, token in enumerate(row) if token in ends), len(row))
        expected.append(tuple(row[: end + 1]))
    options = {"max_tokens": max_tokens, "stop_token_ids": ends, **shared, **(ours or {})}
    found = llm.generate(prompt, beam_width=width, n=width, **options)
    assert [choice.token_ids for choice in found.choices] == expected
    return tuple(expected)


@pytest.mark.parametrize(("text", "width"), [("Hello", 2), ("the apple pie", 3), ("user and", 6)])
def test_the_tiny_model_gives_the_same_beams(tiny, text, width):
    ends = tuple(range(2, 300, 14))  # Many, so that a random model's beams end at many lengths.
    searches = {
        compare(tiny, text, width, 12, ends, length_penalty=penalty, early_stopping=stopping)
        for penalty, stopping in PENALTIES_AND_STOPPING
    }
    assert len(searches) >= 3, "the settings should matter"


def test_penalties_and_masks_act_as_they_do_in_transformers(tiny):
    ends = tuple(range(2, 300, 14))
    plain = compare(tiny, "Hello", 3, 20, ends)
    first = plain[0][0]
    cases = [
        {"repetition_penalty": 0.3},
        {"ours": {"min_tokens": 19}, "theirs": {"min_new_tokens": 19}},
        {"ours": {"logit_bias": {first: -9}}, "theirs": {"sequence_bias": [[[first], -9.0]]}},
    ]
    for case in cases:
        assert compare(tiny, "Hello", 3, 20, ends, **case) != plain


def turn(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "width", "penalty", "stopping"),
    [
        ("The tide came in and", 4, 1, False),
        ("def fibonacci(n):", 2, 2, "never"),
        (turn("What is the capital of France?"), 3, 1, True),
        (turn("What is the capital of France?"), 3, 2, "never"),
        (turn("What is the capital of France?"), 5, 0, False),
        (turn("Say hello."), 4, -0.5, False),
        (turn("Say hello."), 4, 1, "never"),
        (turn("What is 2 + 2?"), 8, 0.6, True),
    ],
)
def test_smollm2_gives_the_same_beams(smol, text, width, penalty, stopping):
    compare(smol, text, width, 20, length_penalty=penalty, early_stopping=stopping)
