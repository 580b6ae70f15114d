"""Texts and pairs are tokenized and cut as transformers does it, and huge ones are not all read."""

import json
import pickle
import random

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from skipstone import ModelError
from skipstone.pooling.tokenizing import Limit, TextTokenizer, TextTooLongError
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import change_json

PARTS = ["the", " ", "\n", "Apple", "pie", "é", "中", "[SEP]", "\0", ",", "x" * 101, "hello world"]
RNG = random.Random(0)
TEXTS = ["", " ", *("".join(RNG.choices(PARTS, k=RNG.randint(1, 20))) for _ in range(60))]


def open_tokenizer(folder):
    return TextTokenizer(folder, lower_case=False, token_types=True)


def singles(tokenizer, texts, limit, prompt=""):
    count = len(tokenizer.encode([prompt])[0])
    return [
        tokenizer.single(index, text, limit, special=True, prompt_tokens=count)
        for index, text in enumerate(tokenizer.read(texts, limit, prompt))
    ]


def as_word_list(folder, newline="\n", **settings):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_bytes("".join(word + newline for word in vocabulary).encode())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def with_saved_padding(folder):
    core = Tokenizer.from_file(str(folder / "tokenizer.json"))
    core.enable_padding(length=128)
    core.enable_truncation(7)
    core.save(str(folder / "tokenizer.json"))


FORMS = {
    "saved padding": with_saved_padding,
    "vocab.txt": as_word_list,
    "cased, from Windows": lambda folder: as_word_list(folder, "\r\n", do_lower_case=False),
    "settings that win": lambda folder: change_json(
        folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=False
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_texts_and_pairs_are_transformers(tmp_path, form):
    FORMS[form](write_tiny_encoder(tmp_path))
    ours, theirs = open_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for side, length in [("right", 500), ("right", 12), ("right", 13), ("left", 12)]:
        limit, options = Limit(length, side, "texts"), {"truncation": True, "max_length": length}
        theirs.truncation_side, read = side, ours.read(TEXTS, limit)
        assert singles(ours, TEXTS, limit) == theirs(TEXTS, **options)["input_ids"]
        pairs = [ours.pair(0, *pair, limit) for pair in zip(read, read[::-1], strict=True)]
        expected = theirs(TEXTS, TEXTS[::-1], **options)
        assert [pair.token_ids for pair in pairs] == expected["input_ids"]
        assert [pair.token_types for pair in pairs] == expected["token_type_ids"]


def test_spaces_that_an_editor_left_in_a_word_list_are_ignored(tmp_path):
    expected = open_tokenizer(write_tiny_encoder(tmp_path)).encode(TEXTS)
    as_word_list(tmp_path, " \n")
    assert open_tokenizer(tmp_path).encode(TEXTS) == expected


def test_a_word_list_with_other_rules_or_no_special_tokens_is_refused(tmp_path):
    as_word_list(write_tiny_encoder(tmp_path), tokenizer_class="BertJapaneseTokenizer")
    with pytest.raises(ModelError, match="BertJapaneseTokenizer"):
        open_tokenizer(tmp_path)
    change_json(tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    with pytest.raises(ModelError, match=r"no line for the token '\[CLS\]'"):
        open_tokenizer(tmp_path)


@pytest.fixture
def counted(embedder_folder, monkeypatch):
    """A tokenizer, and the sizes of the texts that it tokenizes."""
    tokenizer, sizes = open_tokenizer(embedder_folder), []
    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t: sizes.extend(map(len, t)) or encode(t))
    return tokenizer, sizes


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_is_cut_as_if_it_had_been_read_whole(counted, side):
    (tokenizer, sizes), limit = counted, Limit(50, side, "texts")
    start, end = "hello " + " " * 20_000 + "cat " * 60, "dog " * 30 + "pie " * 30
    found = singles(tokenizer, [start + "abc " * 5_000_000 + end], limit, "query: ")
    assert sum(sizes) < 200_000
    assert found == singles(tokenizer, ["hello " + "cat " * 60 + end], limit, "query: ")
    assert tokenizer.tokenizer.decode(found[0]).startswith("[CLS] query :")


def test_a_huge_text_is_refused_without_being_read_whole(counted):
    (tokenizer, sizes), limit = counted, Limit(50, None, "texts")
    with pytest.raises(
        TextTooLongError, match=r"index 1 has more than \d+ tokens.* is 50"
    ) as caught:
        singles(tokenizer, ["a", "abc " * 5_000_000], limit)
    assert sum(sizes) < 50_000
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.index, copy.limit) == (str(caught.value), 1, 50)


def test_a_text_with_few_tokens_is_read_up_to_a_limit_of_characters(counted):
    (tokenizer, _), limit = counted, Limit(50, None, "texts")
    assert singles(tokenizer, ["a" + " " * 100_000 + "b"], limit) == singles(
        tokenizer, ["a b"], limit
    )
    with pytest.raises(TextTooLongError, match="more than 1048576 characters"):
        singles(tokenizer, [" " * 2**21], limit)
