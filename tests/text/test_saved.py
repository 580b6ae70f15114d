"""Tokenizers as fine-tuners save them, against transformers and SentencePiece."""

import json
import re
import shutil
from pathlib import Path

import pytest

from skipstone import LLM, Constraint, ModelError, RequestError
from skipstone.text.tokenizer import Tokenizer
from tests.server.harness import user
from tests.text.saved import (
    NUM_SPECIAL,
    TEXTS,
    declare,
    write_json,
    write_merges,
    write_sentencepiece,
    write_tekken,
)
from tests.text.test_tiktoken import ids_of
from tests.tiny import CHAT_TEMPLATE, tiny_tokenizer, write_tokenizer

SIZE = tiny_tokenizer().get_vocab_size()


def edit_config(folder, **changes):
    file = folder / "tokenizer_config.json"
    write_json(file, json.loads(file.read_text()) | changes)
    return folder


def assert_as_transformers(folder, *texts):
    from transformers import AutoTokenizer

    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert ours.eos_token_id == theirs.eos_token_id
    for text in texts:
        ids = ours.encode(text)
        assert ids == theirs.encode(text), text
        for skip in (False, True):
            expected = theirs.decode(ids, skip_special_tokens=skip)
            assert ours.decode(ids, skip_special_tokens=skip) == expected
    return ours


def test_a_token_that_only_the_config_declares_is_one_token(tmp_path):
    write_tokenizer(tmp_path)
    declared = declare(think=SIZE, end=SIZE + 1)
    declared[str(SIZE + 1)] |= {"special": True, "rstrip": True}
    edit_config(tmp_path, added_tokens_decoder=declared, eos_token="<end>")
    ours = assert_as_transformers(tmp_path, "a<think> b<end>  c")
    assert (ours.encode("<think>"), ours.eos_token_id) == ([SIZE], SIZE + 1)


def test_the_older_files_add_tokens_and_name_the_end(tmp_path):
    write_tokenizer(tmp_path)
    write_json(tmp_path / "added_tokens.json", {"<end>": SIZE + 1, "<think>": SIZE})
    write_json(tmp_path / "special_tokens_map.json", {"eos_token": {"content": "<end>"}})
    assert assert_as_transformers(tmp_path, "a<think> b<end>").eos_token_id == SIZE + 1
    edit_config(tmp_path, added_tokens_decoder={})  # The newer layout, which leaves both unread.
    assert assert_as_transformers(tmp_path, "a<think> b<end>").eos_token_id == 2


def test_a_declared_token_keeps_its_id_past_a_gap_or_in_a_spare_token_s_place(tmp_path):
    write_tokenizer(tmp_path)
    core = tiny_tokenizer()
    core.add_special_tokens(["<|reserved_0|>", "<mine>"])
    core.save(str(tmp_path / "tokenizer.json"))
    declared = declare(turn=SIZE, reserved_1=SIZE + 1, far=SIZE + 5, clash=40)
    ours = Tokenizer.load(edit_config(tmp_path, added_tokens_decoder=declared))
    assert ours.encode("<turn><mine><far>") == [SIZE, SIZE + 1, SIZE + 5]
    assert ours.decode([SIZE + 3, SIZE + 5], skip_special_tokens=True) == "<far>"
    assert ours.encode("<clash>") == core.encode("<clash>").ids


@pytest.mark.parametrize("listed", [[1], {"x": {"content": "a"}}, {"1": "a"}, declare(far=10**8)])
def test_a_wrong_list_of_added_tokens_is_named_and_tokenizer_json_needs_none(
    tmp_path, caplog, listed
):
    cause = r"does not pair each added token|the id 100000000"
    write_merges(tmp_path, "GPT2Tokenizer", added_tokens_decoder=listed)
    with pytest.raises(ModelError, match=cause):
        Tokenizer.load(tmp_path)
    write_tokenizer(tmp_path)
    assert Tokenizer.load(edit_config(tmp_path, added_tokens_decoder=listed)).vocab_size == SIZE
    assert re.search(cause, caplog.text)


@pytest.mark.parametrize("kind", ["Qwen2Tokenizer", "GPT2Tokenizer"])
def test_a_vocabulary_and_its_merges(tmp_path, kind):
    write_merges(tmp_path, kind, added_tokens_decoder=declare(think=SIZE))
    texts = [*TEXTS, "<|im_start|>user<think><|im_end|>"]
    ours = assert_as_transformers(tmp_path, *texts)
    merges = tmp_path / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert list(map(Tokenizer.load(tmp_path).encode, texts)) == list(map(ours.encode, texts))


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False, "split_digits": True}])
def test_a_sentencepiece_model_gives_its_library_s_tokens(tmp_path, options):
    theirs, ours = write_sentencepiece(tmp_path, **options), Tokenizer.load(tmp_path)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text), skip_special_tokens=True) == text
    assert ours.eos_token_id == theirs.eos_id()


def test_a_sentencepiece_model_with_tokens_added_to_it(tmp_path):
    size = write_sentencepiece(tmp_path).vocab_size()
    declared = declare(turn=size) | {str(size + 1): {"content": "<end>", "special": True}}
    edit_config(tmp_path, added_tokens_decoder=declared, add_bos_token=True, legacy=False)
    declared[str(size)]["normalized"] = False
    edit_config(tmp_path, added_tokens_decoder=declared, eos_token="<end>")
    assert_as_transformers(tmp_path, "Hello", "the<turn>pie<end> apple</s>the")
    ours = Tokenizer.load(edit_config(tmp_path, added_tokens_decoder=declare(a=3), legacy=True))
    assert ours.encode("<a>the") == [1, 3, *ours.encode("the")[1:]]


def test_tekken_s_ranks_follow_its_special_tokens(tmp_path):
    ours = Tokenizer.load(write_tekken(tmp_path))
    words = [NUM_SPECIAL + id_ for id_ in ids_of("cab", " abcab", "1", "2", "\n", "\n")]
    assert ours.encode("[INST]cab abcab12\n\n") == [1, 3, *words]
    assert (ours.eos_token_id, ours.decode([29, *words[:1]])) == (2, "<SPECIAL_29>cab")


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def as_pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")


@pytest.mark.parametrize(("damage", "cause"), [(cut, "damaged|not valid"), (as_pointer, "LFS")])
@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_tokenizer, "tokenizer.json"),
        (write_tekken, "tekken.json"),
        (write_sentencepiece, "tokenizer.model"),
    ],
)
def test_a_file_that_is_cut_or_was_never_fetched_is_named(tmp_path, write, name, damage, cause):
    write(tmp_path)
    damage(tmp_path / name)
    with pytest.raises(ModelError, match=f"{name} is .*({cause})"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("lines", [0, 20])
def test_merges_that_end_early_are_refused(tmp_path, lines):
    file = write_merges(tmp_path) / "merges.txt"
    file.write_text("\n".join(file.read_text().split("\n")[:lines]))
    with pytest.raises(ModelError, match=r"merges\.txt is damaged: it is cut short"):
        Tokenizer.load(tmp_path)


def test_smollm2_s_vocabulary_and_merges_alone_give_its_tokens(smol_135m, tmp_path):
    whole = Tokenizer.load(smol_135m)
    whole._core.model.save(str(tmp_path))
    shutil.copy(smol_135m / "tokenizer_config.json", tmp_path)
    text = f"<|im_start|>user\n{Path(__file__).read_text()}<|im_end|>".replace("  ", " ")
    assert Tokenizer.load(tmp_path).encode(text) == whole.encode(text)


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_merges(folder, "CLIPTokenizer"),
        lambda folder: write_sentencepiece(folder, model_type="unigram"),
        lambda folder: write_sentencepiece(folder, normalization_rule_name="nfkc"),
    ],
    ids=["class", "unigram", "normalizer"],
)
def test_a_kind_that_would_be_read_wrongly_is_refused(tmp_path, write):
    write(tmp_path)
    with pytest.raises(ModelError, match="save_pretrained"):
        Tokenizer.load(tmp_path)


def test_a_tokenizer_file_may_have_a_byte_order_mark(tmp_path):
    write_tokenizer(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig")
    assert Tokenizer.load(tmp_path).encode(TEXTS[0]) == tiny_tokenizer().encode(TEXTS[0]).ids


@pytest.fixture
def weights(tiny_model, tmp_path):
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny_model / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "write",
    [
        lambda folder: write_tekken(folder, 7),
        lambda folder: write_merges(folder, chat_template=CHAT_TEMPLATE),
        lambda folder: write_sentencepiece(folder, {"chat_template": CHAT_TEMPLATE}),
    ],
    ids=["tekken", "merges", "sentencepiece"],
)
def test_a_model_chats_under_a_grammar_with_each_form(weights, write):
    write(weights)
    with LLM(weights, threads=1, progress=False) as llm:
        assert (
            llm.chat(user("Hi"), constraint=Constraint(regex="(the pie ){2}é")).text
            == "the pie the pie é"
        )


def test_a_token_that_the_embedding_lacks_is_named_and_the_rest_work(weights):
    write_tokenizer(weights)
    edit_config(weights, added_tokens_decoder=declare(pad=400), eos_token="<pad>")
    with LLM(weights, threads=1, progress=False) as llm:
        assert llm.chat(user("Hi"), constraint=Constraint(regex="a+b"), max_tokens=3).text
        with pytest.raises(RequestError, match=r"'<pad>'.*301 rows"):
            llm.generate("a<pad>")
