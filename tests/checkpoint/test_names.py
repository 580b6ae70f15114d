"""What each way of writing a model's name means, and which GGUF file a label picks."""

import pytest

from skipstone.checkpoint.hub.labels import choose_gguf, gguf_models
from skipstone.checkpoint.hub.names import HubName, OllamaName, at_revision, match_name, parse_name
from skipstone.errors import ModelError

MEANINGS = {
    "o/r:Q4_K_M": HubName("o/r", "Q4_K_M"),
    "o/r:Q4_K_M@v1": HubName("o/r", "Q4_K_M", "v1"),
    "o/r@refs/pr/3:q8_0": HubName("o/r", "q8_0", "refs/pr/3"),
    "o/r:latest": HubName("o/r"),
    "o/r.gguf": HubName("o/r.gguf"),
    "hf.co/o/r:UD-Q4_K_XL": HubName("o/r", "UD-Q4_K_XL"),
    "huggingface.co/o/r": HubName("o/r"),
    "hf://o/r/m.Q8_0.gguf": HubName("o/r", "m.Q8_0.gguf"),
    "o/r:m-Q8_0.gguf": HubName("o/r", "m-Q8_0.gguf"),
    "o/r/big/m-00002-of-00002.gguf": HubName("o/r", "big/m-00002-of-00002.gguf"),
    "https://huggingface.co/o/r/": HubName("o/r"),
    "https://huggingface.co/o/r/tree/v1": HubName("o/r", None, "v1"),
    "https://huggingface.co/o/r/tree/main/Q6_K": HubName("o/r", "Q6_K", "main"),
    "https://huggingface.co/o/r/blob/main/config.json": HubName("o/r", None, "main"),
    "https://hf.co/o/r/resolve/refs%2Fpr%2F3/a%20b.gguf?download=true": HubName(
        "o/r", "a b.gguf", "refs/pr/3"
    ),
    "ollama:llama3.2": OllamaName(model="llama3.2"),
    "ollama:qwen3:4b-q8_0": OllamaName(model="qwen3", tag="4b-q8_0"),
    "ollama://me/mine": OllamaName(namespace="me", model="mine"),
    "ollama:hf.co/o/r:Q4_0": OllamaName(host="hf.co", namespace="o", model="r", tag="Q4_0"),
    "ollama:box:5000/n/m:t": OllamaName(host="box:5000", namespace="n", model="m", tag="t"),
}


@pytest.mark.parametrize(("name", "meaning"), MEANINGS.items())
def test_a_name_has_its_meaning_and_keeps_it_when_printed(name, meaning):
    assert parse_name(name) == parse_name(str(meaning)) == meaning


@pytest.mark.parametrize(
    "name",
    [
        *("ollama:", "ollama:../../x", "ollama:a/../b", "ollama:a:..", "ollama:a/b/c/d"),
        *("o/r:", "o/r@a:b@c", "o/r:a\x1bb", "https://example.com/o/r/m.gguf", "a" * 5000),
        "https://huggingface.co/o/r/tree/..%2F..",
    ],
)
def test_a_malformed_name_is_refused(name):
    with pytest.raises(ModelError, match=r"There is no|is not the name") as caught:
        parse_name(name)
    assert str(caught.value).isprintable()


def test_a_mistyped_file_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models/old").mkdir(parents=True)
    for name in ("typo.gguf", "models/typo.gguf", "models/old/typo.gguf"):
        with pytest.raises(ModelError, match="There is no file"):
            parse_name(name)


def test_a_separate_revision_applies_only_on_the_hub(tmp_path):
    assert at_revision("hf.co/o/r:Q4_0", "v1") == "o/r:Q4_0@v1"
    assert at_revision(tmp_path, "v1") == tmp_path
    assert at_revision("ollama:m", "v1") == "ollama:m"
    with pytest.raises(ModelError, match="already"):
        at_revision("o/r@v2", "v1")


def test_a_client_may_spell_a_known_name_in_other_ways():
    known = ["o/r:Q4_K_M", "ollama:Llama3.2:latest", "ollama:qwen3:4b", "/m/a.gguf"]
    spellings = ["hf.co/o/r:q4_k_m@main", "llama3.2", "qwen3:4b", "/m/a.gguf:latest"]
    assert [match_name(name, known) for name in spellings] == known
    for other in ("o/r", "o/r:Q8_0", "o/r:Q4_K_M@v1", "qwen3", "/m/../m/a.gguf", "ollama:*"):
        assert match_name(other, known) is None


FILES = [
    "BF16/Tiny-Q2-BF16-00002-of-00002.gguf",
    "BF16/Tiny-Q2-BF16-00001-of-00002.gguf",
    "Q6_K/model.gguf",
    "Tiny-IQ4_XS-imatrix.gguf",
    "Tiny-Q4_K.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_XL.gguf",
    "Tiny.i1-Q4_0.gguf",
    "Tiny-Q4_0_4_4.gguf",
    "Tiny-MXFP4_MOE.GGUF",
    "tiny-q5_k_m.gguf",
    "tiny-q5_k_m-00001-of-00002.gguf",
    "tiny-q5_k_m-00002-of-00002.gguf",
    "tiny_fp16.gguf",
    *("mmproj-F16.gguf", "Tiny.mmproj-Q8_0.gguf", "imatrix_unsloth.gguf", "mtp-Tiny-Q8_0.gguf"),
    *("._Tiny-Q8_0.gguf", "Q8_0.txt"),
]


@pytest.mark.parametrize(
    ("label", "places"),
    {
        None: [5],
        "q4_k_m": [5],
        "Q4_K": [4],
        "bf16": [1, 0],
        "Q6_K": [2],
        "IQ4_XS": [3],
        "UD-Q4_K_XL": [6],
        "Q4_K_XL": [6],
        "Q4_0": [7],
        "MXFP4_MOE": [9],
        "Q5_K_M": [10],
        "FP16": [13],
        "tiny-q4_k.gguf": [4],
        "Tiny-Q4_K": [4],
        "tiny-q5_k_m-00002-of-00002.gguf": [11, 12],
    }.items(),
)
def test_a_label_picks_one_model_with_all_its_shards(label, places):
    assert choose_gguf(FILES, label, "o/r").files == tuple(FILES[at] for at in places)


@pytest.mark.parametrize("label", ["Q8_0", "F16", "mmproj-F16.gguf", "imatrix_unsloth", "Q4"])
def test_an_unknown_label_lists_those_there_are(label):
    with pytest.raises(ModelError, match="Choose one of BF16, Q6_K, IQ4_XS, MXFP4_MOE, Q4_0_4_4, "):
        choose_gguf(FILES, label, "o/r")


def test_models_that_share_a_quantization_go_by_their_files_names():
    files = ["b-Q8_0.gguf", "a-Q8_0.gguf", "plain.gguf"]
    assert [model.label for model in gguf_models(files)] == sorted(files)
    assert choose_gguf(files, None, "o/r").files == ("a-Q8_0.gguf",)
    with pytest.raises(ModelError, match=r"2 models labelled 'Q8_0'.*o/r:a-Q8_0\.gguf"):
        choose_gguf(files, "Q8_0", "o/r")
