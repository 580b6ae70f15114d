"""A vision-language checkpoint serves its language model."""

import json
import shutil

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from skipstone import LLM
from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.hub import resolve_model
from skipstone.checkpoint.reader import Checkpoint
from tests.backends.cpu.harness import edit_config, native_logits, random_tokens
from tests.checkpoint.mock_hub import REPO

TOKENS = random_tokens(40)


@pytest.fixture
def folder(family_model, tmp_path):
    return shutil.copytree(family_model("gemma3"), tmp_path / "model")


def logits(folder):
    return native_logits(folder, TOKENS, threads=1)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_both_spellings_of_the_names_are_one_model(folder, prefix):
    before, weights = logits(folder), load_file(folder / "model.safetensors")
    text = {n.split("model.")[-1]: w for n, w in weights.items() if "language_model" in n}
    save_file({prefix + name: w for name, w in text.items()}, folder / "model.safetensors")
    assert np.array_equal(logits(folder), before)


def test_a_language_model_that_transformers_saved_alone_is_the_same_model(family_model, tmp_path):
    from transformers import AutoModelForCausalLM

    AutoModelForCausalLM.from_pretrained(family_model("qwen3_5")).save_pretrained(tmp_path)
    assert Checkpoint(tmp_path).config["model_type"] == "qwen3_5_text"
    assert "model.language_model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert np.array_equal(logits(tmp_path), logits(family_model("qwen3_5")))


def test_a_wrapper_may_untie_the_head(folder):
    before, weights = logits(folder), load_file(folder / "model.safetensors")
    [embedding] = (weight for name, weight in weights.items() if "embed_tokens" in name)
    save_file(weights | {"language_model.lm_head.weight": -embedding}, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=False)
    assert np.array_equal(logits(folder), -before)


def test_shards_that_only_read_images_are_downloaded_only_on_request(folder, hub):
    before, weights = logits(folder), load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    shards = {n: f"{'text' if 'language' in n else 'images'}.safetensors" for n in weights}
    for shard in set(shards.values()):
        save_file({n: w for n, w in weights.items() if shards[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    hub.files = {file.name: file.read_bytes() for file in folder.iterdir()}

    downloaded = resolve_model(REPO)
    assert "images.safetensors" not in hub.downloads
    assert np.array_equal(logits(downloaded), before)
    hub.requests.clear()
    assert resolve_model(REPO) == downloaded
    assert not hub.requests
    assert (resolve_model(REPO, with_vision=True) / "images.safetensors").is_file()


def test_end_tokens_come_from_the_wrapper_or_else_text_config(folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, "eos_token_id")
    assert Checkpoint(folder).generation_config["eos_token_id"] == 2
    edit_config(folder, eos_token_id=[1, 106])
    assert Checkpoint(folder).generation_config["eos_token_id"] == [1, 106]


def test_a_template_may_be_the_processors_alone(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>"}))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ bos_token }}!"}))
    assert ChatTemplate.load(tmp_path).render([]) == "<s>!"


def test_an_image_becomes_a_placeholder(folder):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]}]
    with LLM(folder, threads=1, progress=False) as llm:
        prompt = llm.chat(messages, max_tokens=1).prompt_token_ids
        assert "[image omitted]" in llm.detokenize(prompt)
