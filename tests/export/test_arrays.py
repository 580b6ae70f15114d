"""`LLM.hidden_states`."""

import inspect
import textwrap

import numpy as np
import pytest

from skipstone import LLM, RequestError
from tests.export.reference import cosines, reference_states

PROMPT = [(7 * at) % 290 + 3 for at in range(100)]
PROSE = (
    "The ferry left at 6:40 with 212 passengers, three of whom had never seen the sea. Am Abend "
    "erreichte sie den Hafen, wo der Regen längst aufgehört hatte. If 3x + 7 = 31, what is x? 🦊"
)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, quantization="none", progress=False) as llm:
        yield llm


def test_each_id_is_the_residual_stream_entering_that_layer(llm, tiny_model):
    expected = reference_states(tiny_model, PROMPT)
    got = llm.hidden_states(PROMPT, range(4))
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, expected, atol=1e-3 * np.abs(expected).max())
    assert np.array_equal(llm.hidden_states(PROMPT, [3, 1]), got[:, [3, 1]])
    assert np.array_equal(llm.hidden_states(PROMPT), got[:, [2, 1, 0, 3]])


def test_a_batch_gives_each_prompt_the_bits_that_it_has_alone(llm):
    prompts = [PROMPT, "Hello and apple pie", [5], PROMPT[:70]]
    for prompt, states in zip(prompts, llm.hidden_states(prompts), strict=True):
        assert np.array_equal(states, llm.hidden_states(prompt))


def test_a_prompt_may_fill_the_context(llm):
    assert len(llm.hidden_states([5] * llm.max_model_len, [0])) == llm.max_model_len


@pytest.mark.parametrize("layers", [[], [4], [-1], [1.5], 2, "2"])
def test_layers_that_the_model_lacks_are_refused(llm, layers):
    with pytest.raises(RequestError, match="from 0 to 3"):
        llm.hidden_states(PROMPT, layers)


@pytest.mark.slow
def test_a_real_models_states_match_transformers_by_cosine(smol_135m):
    """Run with `-s` to see the figures."""
    text = f"{PROSE}\n\n{inspect.getsource(textwrap.TextWrapper._wrap_chunks)[:2500]}"
    found = {}
    for quantization in ("none", "q8"):
        with LLM(smol_135m, quantization=quantization, progress=False) as llm:
            token_ids = llm.tokenize(f"<|im_start|>user\n{text}<|im_end|>\n")
            found[quantization] = llm.hidden_states(token_ids, range(31))
    expected = reference_states(smol_135m, token_ids)
    exact, rounded = cosines(found["none"], expected), cosines(found["q8"], expected)
    print(f"{exact.shape}: none min {exact.min():.7f}")
    print(f"q8 mean {rounded.mean():.5f}, worst layer's mean {rounded.mean(0).min():.5f}")
    assert exact.min() >= 0.9999
    assert rounded.mean(axis=0).min() >= 0.995
