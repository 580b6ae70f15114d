"""The derived folder of a GGUF file: its config, its tokenizer, and when it is made."""

import io
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type

from skipstone import LLM, ModelError
from skipstone.chat.template import ChatTemplate
from skipstone.checkpoint.gguf.folder import describe_gguf, gguf_folder
from skipstone.checkpoint.gguf.header import Header
from skipstone.checkpoint.gguf.variants import standardize
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.split_patterns import SPLIT_RULES
from skipstone.models.architectures import build_graph
from skipstone.text.tokenizer import Tokenizer
from tests.checkpoint.gguf.writer import (
    FIRST,
    LLAMA,
    model_metadata,
    tokenizer_metadata,
    write_gguf,
    write_llama,
)
from tests.tiny import tiny_tokenizer, write_tiny_model

TEXT = "<|im_start|>user\nHello, the apple  pie's 12345 ünï 你好🙂\n\n and sing<|im_end|>"


def folder_of(tmp_path, **settings):
    """`settings` are those under tokenizer.ggml."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return gguf_folder(write_llama(tmp_path / "m.gguf", metadata))


def test_it_chats_as_its_original(tmp_path):
    original = write_tiny_model(tmp_path / "original", **LLAMA, dtype="f32")
    replies = []
    for model in (original, folder_of(tmp_path)):
        with LLM(model, quantization="none", threads=1, kv_cache_tokens=128) as llm:
            chat = [{"role": "user", "content": "Hello, <|im_end|>"}]
            reply = llm.chat(chat, max_tokens=8, temperature=0, logprobs=1)
        replies.append((reply.choices, reply.usage.prompt_tokens))
    assert replies[0] == replies[1]


def test_a_warm_start_reads_no_header_and_writes_nothing(tmp_path):
    folder = gguf_folder(file := write_llama(tmp_path / "m.gguf", kind=Type.Q8_0))
    written = (folder / "tokenizer.json").stat().st_mtime_ns
    program = (
        "import sys, pathlib\n"
        "from skipstone.checkpoint import reader\n"
        "from skipstone.checkpoint.gguf.folder import gguf_folder\n"
        "reader.Checkpoint(gguf_folder(pathlib.Path(sys.argv[1])))\n"
        "assert not {'gguf', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, file], check=True)
    assert (folder / "tokenizer.json").stat().st_mtime_ns == written
    assert list(tmp_path.iterdir()) == [file]


def test_a_changed_or_missing_file_is_never_read_by_its_old_header(tmp_path):
    folder = gguf_folder(file := write_llama(tmp_path / "m.gguf"))
    write_llama(file, {"llama.context_length": 99})
    with pytest.raises(ModelError, match=r"m\.gguf has changed"):
        Checkpoint(folder)
    assert Checkpoint(gguf_folder(file)).config["max_position_embeddings"] == 99
    file.unlink()
    with pytest.raises(ModelError, match=r"Cannot read .*m\.gguf: No such file"):
        Checkpoint(folder)


def test_a_marker_outside_the_cache_names_no_file(tmp_path):
    with pytest.raises(ModelError, match="not a folder that Skipstone made here"):
        Checkpoint(shutil.copytree(folder_of(tmp_path), tmp_path / "download"))


def test_templates_and_sampling_defaults_and_their_overrides(tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    metadata["general.sampling.top_p"] = 1.5
    metadata |= {"tokenizer.chat_template": "{{ bos_token }}", "tokenizer.chat_templates": ["a"]}
    metadata |= {"tokenizer.chat_template.tool_use": "{{ 'tools' }}"}
    folder = gguf_folder(file := write_llama(tmp_path / "m.gguf", metadata))
    template, defaults = ChatTemplate.load(folder), Checkpoint(folder).generation_config
    assert (template.render([]), template.render([], tools=[])) == ("<|im_start|>", "tools")
    assert (defaults["temperature"], defaults["top_k"], defaults["top_p"]) == (0.6, 20, 1)

    folder = gguf_folder(file, name="mine", chat_template="{{ 1 }}", generation={"top_k": 5})
    model = Checkpoint(folder)
    assert (model.name, ChatTemplate.load(folder).render([], tools=[])) == ("mine", "1")
    assert (model.generation_config["temperature"], model.generation_config["top_k"]) == (0.6, 5)
    write_llama(file, {"tokenizer.chat_template": "mistral-v7-tekken"})
    assert ChatTemplate.load(gguf_folder(file)) is None


def test_the_header_alone_gives_the_config_and_the_sizes(tmp_path):
    file = write_llama(tmp_path / "m.gguf", {"general.file_type": 15}, kind=Type.Q4_0)
    summary = describe_gguf(io.BytesIO(file.read_bytes()[:12_000]), "m", file.stat().st_size)
    assert summary.config == Checkpoint(gguf_folder(file)).config
    assert (summary.shards, summary.file_type) == (1, "Q4_K_M")
    head = summary.tensors["output.weight"]
    assert (head.type, head.shape, head.nbytes) == ("Q4_0", (301, 96), 301 * 3 * 18)
    assert summary.weight_bytes == pytest.approx(file.stat().st_size, rel=0.1)

    write_llama(file, split_max_tensors=20, small_first_shard=True)
    with (tmp_path / "m-00001-of-00003.gguf").open("rb") as stream:
        summary = describe_gguf(stream, "m")
    assert (summary.shards, summary.tensors) == (3, {})
    assert build_graph(summary.config).context == 512


def test_byte_level_tokens_are_the_originals(tmp_path):
    tokenizer, original = Tokenizer.load(folder_of(tmp_path)), tiny_tokenizer()
    assert tokenizer.encode(TEXT) == original.encode(TEXT).ids
    assert tokenizer.vocab_size == original.get_vocab_size()
    assert (tokenizer.token_bytes(300), sorted(tokenizer.special_tokens)) == (b"", [0, 1, 2])


@pytest.mark.parametrize("pre", {rule: name for name, rule in SPLIT_RULES.items()}.values())
def test_each_rule_keeps_the_text_and_adds_a_bos_if_usual(pre, tmp_path):
    tokenizer = Tokenizer.load(folder_of(tmp_path, pre=pre))
    assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT
    assert tokenizer.prefix_ids == [1] * SPLIT_RULES[pre].add_bos


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o"])
def test_letters_outside_ascii_have_a_case(pre):
    [pattern] = SPLIT_RULES[pre].patterns
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    words = [word for word, _ in split.pre_tokenize_str("ÉCOLE DÉJÀ приветМир")]
    assert words == ["ÉCOLE", " DÉJÀ", " привет", "Мир"]


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_tokens_are_the_librarys(prefix, tmp_path):
    import sentencepiece

    rng, model = random.Random(0), io.BytesIO()
    words = ["".join(rng.choices("abcdeé", k=rng.randint(1, 6))) + " " for _ in range(50)] + [
        " "
    ] * 20
    lines = ["".join(rng.choices(words, k=12)) for _ in range(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=301,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    library = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(301))
    types = [2, 3, 3, *(6 if library.is_byte(id_) else 1 for id_ in ids[3:])]
    settings = {"tokens": library.id_to_piece(ids), "scores": library.get_score(ids)}
    tokenizer = Tokenizer.load(
        folder_of(tmp_path, model="llama", token_type=types, add_space_prefix=prefix, **settings)
    )
    for text in (*lines, "", " ", "x你🙂\n  ab"):
        assert tokenizer.encode(text) == library.encode(text, add_bos=True)
        assert tokenizer.decode(library.encode(text)) == text


@pytest.mark.parametrize(
    ("added", "settings", "ends"),
    [
        (["<|eot_id|>", "<|end|>", "</s>"], {}, ["<|eot_id|>", "<|end|>"]),
        (["<|return|>", "<|call|>", "<|end|>"], {}, ["<|return|>", "<|call|>"]),
        (["one", "two", "three"], {"eot_token_id": 3, "eos_token_ids": [4, 9999]}, ["one", "two"]),
    ],
)
def test_every_end_token_is_found(added, settings, ends, tmp_path):
    tokens = tokenizer_metadata()["tokenizer.ggml.tokens"]
    tokens[3:6] = added
    folder = folder_of(tmp_path, tokens=tokens, **settings)
    found = Checkpoint(folder).generation_config["eos_token_id"]
    assert {tokens[id_] for id_ in found} == {"<|im_end|>", "<|endoftext|>", *ends}


def config_of(tmp_path, architecture, tensors=(), **settings):
    file = write_gguf(
        tmp_path / "m.gguf", model_metadata(architecture, LLAMA, **settings), dict(tensors)
    )
    config = describe_gguf(io.BytesIO(file.read_bytes()), "m").config
    build_graph(json.loads(json.dumps(config)))
    return config


def test_ollamas_gemma3_is_corrected_as_ollama_corrects_it(tmp_path):
    settings = {"block_count": 34, "attention.sliding_window": 8, "rope.freq_base": None}
    own = {"rope.local.freq_base": 500.0, "rope.global.freq_base": 9000.0}
    vision = {"v.blk.0.attn_q.weight": np.ones(4, "f4"), "mm.input_projection": np.ones(4, "f4")}
    assert config_of(tmp_path, "gemma3", vision, **settings, **own)["rope_parameters"] == {
        "full_attention": {"rope_type": "linear", "rope_theta": 9000, "factor": 8},
        "sliding_attention": {"rope_type": "default", "rope_theta": 500},
    }
    unscaled = config_of(tmp_path, "gemma3", **settings)["rope_parameters"]
    assert unscaled["full_attention"]["rope_type"] == "default"
    smallest = settings | own | {"block_count": 26, "final_logit_softcapping": 30.0}
    assert config_of(tmp_path, "gemma3", **smallest)["rope_parameters"]["full_attention"] == {
        "rope_type": "default",
        "rope_theta": 9000,
    }


def test_ollamas_gemma3_gets_a_template(tmp_path):
    metadata = model_metadata("gemma3", LLAMA, **{"mm.tokens_per_image": 4})
    file = write_gguf(tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": None}, FIRST)
    turns = zip(("system", "user", "assistant", "user"), ("S", " a ", "b", "c"), strict=True)
    text = ChatTemplate.load(gguf_folder(file)).render(
        [{"role": r, "content": c} for r, c in turns]
    )
    assert text == (
        "<|im_start|><start_of_turn>user\nS\n\na<end_of_turn>\n<start_of_turn>model\nb<end_of_turn>\n"
        "<start_of_turn>user\nc<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(
    ("architecture", "per_layer", "ending"),
    [
        ("gemma4", 8, "<|turn>user\nHi<turn|>\n<|turn>model\n"),
        ("gemma4", 0, "<|turn>user\nHi<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"),
        ("gptoss", 0, "<|start|>user<|message|>Hi<|end|><|start|>assistant"),
    ],
)
def test_gemma4_and_gpt_oss_get_a_template_only_if_they_have_none(architecture, per_layer, ending):
    metadata = {"general.architecture": architecture}
    metadata["gemma4.embedding_length_per_layer_input"] = per_layer

    def rendered(**own):
        source = standardize(Header(metadata | own, {})).metadata["tokenizer.chat_template"]
        return ChatTemplate({"default": source}, {}).render([{"role": "user", "content": "Hi"}])

    assert rendered().endswith(ending)
    assert rendered(**{"tokenizer.chat_template": "{{ messages[0].content }}"}) == "Hi"


def test_ollamas_mistral3_has_its_own_keys(tmp_path):
    scaling = {"type": "yarn", "factor": 16.0, "original_context_length": 32, "beta_fast": 24.0}
    settings = {f"rope.scaling.{key}": value for key, value in scaling.items()}
    settings |= {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1}
    config = config_of(tmp_path, "mistral3", **settings)
    rope = config["rope_parameters"]
    assert (config["model_type"], rope["beta_fast"], rope["mscale_all_dim"]) == (
        "ministral3",
        24,
        1,
    )
    unset = {"rope.scaling.type": "", "rope.scaling.factor": 0.0}
    assert config_of(tmp_path, "mistral3", **unset)["rope_parameters"]["rope_type"] == "default"


def test_ollamas_gpt_oss_has_its_own_names(tmp_path):
    settings = {"expert_count": 4, "expert_used_count": 2, "attention.sliding_window": 8}
    settings |= {"rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
    shapes = {"attn_sinks": 6, "ffn_norm.weight": 96, "attn_out.weight": (96, 48)}
    shapes |= {"ffn_down_exps.weight": (4, 96, 40)}
    tensors = {f"blk.0.{name}": np.ones(shape, "f4") for name, shape in shapes.items()}
    config = config_of(tmp_path, "gptoss", tensors, **settings)
    assert (config["head_dim"], config["intermediate_size"]) == (8, 40)
    assert config["layer_types"] == ["sliding_attention", "full_attention", "sliding_attention"]
    assert config["rope_parameters"].items() >= {"rope_type": "yarn", "truncate": False}.items()


def test_gemma4s_tokenizer_follows_its_merges_under_ollamas_name_too(tmp_path):
    pieces = ["<pad>", "<bos>", "<eos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["a", "b", "\u2581", "ab", "\u2581a"]
    settings = {"attention.key_length_swa": 8, "attention.sliding_window": 8}
    settings["attention.sliding_window_pattern"] = [True, True, False]
    own = {
        "model": "llama",
        "tokens": pieces,
        "merges": ["\u2581 a", "a b"],
        "add_bos_token": False,
    }
    metadata = model_metadata("gemma4", LLAMA, **settings)
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    metadata["tokenizer.ggml.token_type"] = [3] * 3 + [6] * 256 + [1] * 5
    tokenizer = Tokenizer.load(gguf_folder(write_gguf(tmp_path / "m.gguf", metadata, FIRST)))
    expected = ["<bos>", "ab", "\u2581a", "b", "<0x0A>"]
    assert [pieces[id_] for id_ in tokenizer.encode("ab ab\n")] == expected


def test_pytorch_refuses_it(tmp_path):
    with pytest.raises(ModelError, match="only the native back end runs GGUF"):
        LLM(folder_of(tmp_path), backend="torch")
