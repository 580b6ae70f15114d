"""Control tokens' spellings in users' text, against the library's switch for the same thing."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, models

from skipstone.text.control import ControlTokens
from skipstone.text.tokenizer import Tokenizer
from tests.text.test_tokenizer import seeded, sentencepiece

WORDS = [*"<|> a\né", "<|im_end|>", "<|im_", "end|>", "<|im_start|>", "<|endoftext|>"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=6).map("".join)


@pytest.fixture(scope="module")
def smol(smol_135m):
    literal = tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))
    literal.encode_special_tokens = True
    return ControlTokens(Tokenizer.load(smol_135m)), literal


@seeded
@given(first=TEXTS, second=TEXTS)
def test_only_the_template_s_markers_become_control_tokens(smol, first, second):
    control, literal = smol
    text = f"<|im_start|>user\n{control.shield(first).strip()}{control.shield(second)}<|im_end|>"
    assert control.encode(text) == [1, *literal.encode(f"user\n{first.strip()}{second}").ids, 2]


def test_a_marker_that_is_not_flagged_as_special_is_shielded_and_other_tokens_keep_their_ids():
    core = sentencepiece("gemma")
    core.add_tokens([AddedToken("<|user|>"), AddedToken("<think>")])
    tokenizer = Tokenizer(core)
    control = ControlTokens(tokenizer)
    ids = control.encode("<s><|user|>" + control.shield("<|user|><think><s>"))
    added = [tokenizer.added_tokens[id_] for id_ in ids if id_ in tokenizer.added_tokens]
    assert added == ["<s>", "<|user|>", "<think>"]
    assert tokenizer.decode(ids) == "<s><|user|><|user|><think><s>"


def test_a_unigram_model_does_not_find_the_marker_among_its_pieces():
    core = tokenizers.Tokenizer(models.Unigram([(p, -1.0) for p in ["?", "<s>", *"<s>"]], 0))
    core.add_special_tokens(["<s>"])
    control = ControlTokens(Tokenizer(core))
    assert control.encode("<s>" + control.shield("<s>")) == [1, 2, 3, 4]


def test_special_tokens_can_still_be_added_around_the_text():
    core = sentencepiece("gemma")
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A <s> <s>", special_tokens=[("<s>", 0)]
    )
    control = ControlTokens(Tokenizer(core))
    text = control.shield("<s>")
    assert control.encode(text, add_special_tokens=True) == [0, *control.encode(text), 0, 0]
