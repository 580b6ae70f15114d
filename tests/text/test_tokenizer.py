"""Encoding and incremental decoding, against the tokenizers library and transformers."""

import json
import sys
import threading

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from skipstone.errors import ModelError, RequestError
from skipstone.text.detokenizer import Detokenizer
from skipstone.text.tokenizer import PromptTooLongError, Tokenizer

seeded = settings(derandomize=True, deadline=None, max_examples=80)
TEXTS = st.lists(st.sampled_from([*"ab ,\né🦊語\ufffd", " ab", "<s>"]), max_size=12).map("".join)


def sentencepiece(kind):
    pieces = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab,", "▁a", "▁ab", "▁▁"]
    merges = [("▁", "a"), ("▁a", "b"), ("▁", "▁")]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    core = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    core.add_special_tokens(["<s>"])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind == "llama":
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    elif kind == "gemma":
        core.normalizer = normalizers.Replace(" ", "▁")
        core.decoder = decoders.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        core.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return core


@pytest.fixture(scope="module")
def smol(smol_135m):
    return tokenizers.Tokenizer.from_file(str(smol_135m / "tokenizer.json"))


@pytest.fixture(scope="module", params=["byte-level", "llama", "gemma", "metaspace"])
def core(request):
    return (
        request.getfixturevalue("smol")
        if request.param == "byte-level"
        else sentencepiece(request.param)
    )


@seeded
@given(prompt=TEXTS, reply=TEXTS, skip=st.booleans())
def test_the_pieces_join_to_what_the_reply_adds_to_the_prompt(core, prompt, reply, skip):
    tokenizer = Tokenizer(core)
    before, after = tokenizer.encode(prompt), tokenizer.encode(reply)
    detokenizer = Detokenizer(tokenizer, before, skip)
    pieces = [detokenizer.push(token) for token in after]
    whole = core.decode(before + after, skip_special_tokens=skip)
    assert core.decode(before, skip_special_tokens=skip) + "".join(pieces) == whole
    assert detokenizer.flush() == ""
    assert tokenizer.decode(before + after, skip_special_tokens=skip) == whole


@seeded
@given(ids=st.lists(st.integers(0, 300) | st.integers(0, 49_200), max_size=12))
def test_any_ids_decode_as_the_library_does_broken_characters_included(smol, ids):
    detokenizer = Detokenizer(Tokenizer(smol))
    assert "".join(map(detokenizer.push, ids)) + detokenizer.flush() == smol.decode(ids)


def test_every_token_of_a_real_vocabulary_has_the_right_bytes(smol):
    tokenizer = Tokenizer(smol)
    expected = smol.decode_batch([[id_] for id_ in range(49_152)], skip_special_tokens=False)
    ids = range(tokenizer.vocab_size)
    assert [tokenizer.token_bytes(id_).decode(errors="replace") for id_ in ids] == expected


def test_part_of_a_character_is_displayed_as_bytes():
    tokenizer = Tokenizer(sentencepiece("gemma"))
    shown = [tokenizer.token_text(id_) for id_ in tokenizer.encode(" abé")]
    assert shown == [" ab", "bytes:\\xc3", "bytes:\\xa9"]


def saved(folder, core, **config):
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.load(folder)


@pytest.mark.parametrize("in_file", [False, True])
@pytest.mark.parametrize("in_config", [False, True])
def test_a_raw_prompt_gets_one_bos_if_either_file_asks_for_it(tmp_path, in_file, in_config):
    core = sentencepiece("llama")
    plain = core.encode("ab").ids
    if in_file:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = saved(tmp_path, core, add_bos_token=in_config, bos_token={"content": "<s>"})
    assert tokenizer.encode("ab") == [0] * (in_file or in_config) + plain
    assert tokenizer.encode("ab", add_special_tokens=False) == plain


@pytest.mark.slow
def test_it_encodes_as_transformers_does(smol_135m):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer.load(smol_135m), AutoTokenizer.from_pretrained(smol_135m)
    for text in ["", "\x04", " Größe 12345 🦊\r\n\tx  ", "<|im_start|>user\nHi<|im_end|>"]:
        assert ours.encode(text) == theirs.encode(text)
    assert ours.eos_token_id == theirs.eos_token_id


def test_truncation_and_padding_saved_in_the_file_are_ignored(tmp_path):
    core = sentencepiece("llama")
    expected = core.encode("a b a b").ids
    core.enable_truncation(2)
    core.enable_padding(length=50)
    assert saved(tmp_path, core).encode("a b a b") == expected


def test_a_lone_surrogate_is_the_requests_fault(core):
    with pytest.raises(RequestError, match=r"U\+D83E, at character 2"):
        Tokenizer(core).encode("a \ud83e")


def test_other_threads_run_while_a_text_is_encoded(smol):
    tokenizer, seen = Tokenizer(smol), []
    worker = threading.Thread(target=lambda: seen.append(tokenizer.encode("word " * 40_000)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now only a thread that gives up the GIL lets another run.
    try:
        worker.start()
        ran_meanwhile = not seen
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert ran_meanwhile


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer.json", b'{"version": "1.0", "mod'),
        ("tokenizer.json", b"\xff"),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b"[]"),
    ],
)
def test_a_missing_or_damaged_file_is_named(tmp_path, name, content):
    saved(tmp_path, sentencepiece("llama"))
    path = tmp_path / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(ModelError, match=f"{name}.*[Dd]ownload the model again"):
        Tokenizer.load(tmp_path)


def test_a_huge_text_is_refused_early_only_if_it_cannot_fit(smol):
    tokenizer = Tokenizer(smol)
    with pytest.raises(PromptTooLongError, match="maximum context length is 8192"):
        tokenizer.encode("A word. " * 250_000, limit=8192)
    sparse = ("-" * 999 + "\n") * 80
    ids = tokenizer.encode(sparse)
    assert len(sparse) > 8 * len(ids)
    assert tokenizer.encode(sparse, limit=len(ids)) == ids


def test_chosen_special_tokens_are_shown_while_the_rest_are_skipped(smol):
    detokenizer = Detokenizer(Tokenizer(smol), shown_ids={1})
    assert [detokenizer.push(id_) for id_ in (1, 2)] == ["<|im_start|>", ""]
