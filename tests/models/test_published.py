"""Published models' settings, at their full size, mean here what they mean in transformers."""

import copy
import json
import math
from collections import Counter

import numpy as np
import pytest

from skipstone import ModelError
from skipstone.backends.registry import choose_backend
from skipstone.checkpoint.files import read_config
from skipstone.checkpoint.multimodal import is_vision_tensor, text_name
from skipstone.graph import ops
from skipstone.graph.plan import make_plan
from skipstone.load_options import LoadOptions
from skipstone.models.architectures import build_graph
from skipstone.models.blocks import FULL, SLIDING
from skipstone.models.qwen3_5 import LINEAR


def sizes(kind, *numbers, **others):
    keys = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    keys += ["num_key_value_heads", "vocab_size", "max_position_embeddings"]
    return {"model_type": kind, **dict(zip(keys, numbers, strict=False)), **others}


GEMMA = {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e8,
    "factor": 48.0,
    "llama_4_scaling_beta": 0.1,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 8192,
}


def gemma4(*numbers, period=6, kind="gemma4", **others):
    kinds = [SLIDING if (index + 1) % period else FULL for index in range(numbers[2])]
    ropes = {
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    }
    text = sizes(f"{kind}_text", *numbers, layer_types=kinds, rope_parameters=ropes, **others)
    text |= {"head_dim": 256, "global_head_dim": 512, "final_logit_softcapping": 30.0}
    return {"model_type": kind, "tie_word_embeddings": True, "text_config": text}


def gpt_oss(layers, experts):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    config = sizes("gpt_oss", 2880, 2880, layers, 64, 8, 201088, 131072, head_dim=64)
    config |= {"num_local_experts": experts, "num_experts_per_tok": 4, "swiglu_limit": 7.0}
    return config | {"rope_scaling": rope, "rope_theta": 150000, "sliding_window": 128}


GEMMA4_LARGE = {
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}
# fmt: off
PUBLISHED = {
    "Mistral-7B-Instruct-v0.3": sizes(
        "mistral", 4096, 14336, 32, 32, 8, 32768, 32768,
        rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None,
    ),
    "Mistral-Nemo-Base-2407": sizes(
        "mistral", 5120, 14336, 40, 32, 8, 131072, 128000,
        head_dim=128, rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None,
    ),
    "Devstral-Small-2-24B": {
        "model_type": "mistral3",
        "quantization_config": {
            "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None,
        },
        "tie_word_embeddings": False,
        "text_config": sizes(
            "ministral3", 5120, 32768, 40, 32, 8, 131072, 393216,
            rope_parameters=YARN,
        ),
    },
    "Qwen2.5-7B-Instruct": sizes(
        "qwen2", 3584, 18944, 28, 28, 4, 152064, 32768,
        rope_theta=1e6, sliding_window=131072, use_sliding_window=False, max_window_layers=28,
    ),
    "Qwen3-0.6B": sizes(
        "qwen3", 1024, 3072, 28, 16, 8, 151936, 40960,
        head_dim=128, rope_theta=1000000, rope_scaling=None, tie_word_embeddings=True,
    ),
    "Qwen3-30B-A3B-FP8": sizes(
        "qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 40960,
        head_dim=128, rope_theta=1e6, num_experts=128, num_experts_per_tok=8,
        moe_intermediate_size=768, norm_topk_prob=True,
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
    ),
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": sizes(
            "qwen3_5_text", 1024, 3584, 24, 8, 2, 248320, 262144,
            linear_num_value_heads=16, tie_word_embeddings=True,
            rope_parameters={
                "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
                "rope_theta": 10000000, "partial_rotary_factor": 0.25,
            },
        ),
    },
    "Phi-3-mini-4k-instruct": sizes("phi3", 3072, 8192, 32, 32, 32, 32064, sliding_window=2047),
    "phi-4": sizes("phi3", 5120, 17920, 40, 40, 10, 100352, 16384, rope_theta=250000.0),
    "GLM-4-9B-0414": sizes("glm4", 4096, 13696, 40, 32, 2, 151552, 32768, rms_norm_eps=1e-5),
    "gemma-2-27b-it": sizes(
        "gemma2", 4608, 36864, 46, 32, 16, 256000, 8192, head_dim=128, query_pre_attn_scalar=144,
    ),
    "gemma-3-12b-it": {
        "model_type": "gemma3",
        "text_config": sizes("gemma3_text", 3840, 15360, 48, 16, 8, **GEMMA),
    },
    "gemma-4-E2B-it": gemma4(
        1536, 6144, 35, 8, 1, 262144, 131072,
        period=5, num_kv_shared_layers=20, use_double_wide_mlp=True,
    ),
    "gemma-4-E4B-it": gemma4(2560, 10240, 42, 8, 2, 262144, 131072, num_kv_shared_layers=18),
    "gemma-4-12B-it": gemma4(
        3840, 15360, 48, 16, 8, 262144, 262144,
        kind="gemma4_unified", num_global_key_value_heads=1, **GEMMA4_LARGE,
    ),
    "gemma-4-26B-A4B-it": gemma4(
        2816, 2112, 30, 16, 8, 262144, 262144,
        num_global_key_value_heads=2, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704, **GEMMA4_LARGE,
    ),
    "gemma-4-31B-it": gemma4(
        5376, 21504, 60, 32, 16, 262144, 262144, num_global_key_value_heads=4, **GEMMA4_LARGE
    ),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
}
CHATGLM = {
    "model_type": "chatglm", "hidden_size": 4096, "ffn_hidden_size": 13696, "num_layers": 40,
    "num_attention_heads": 32, "kv_channels": 128, "multi_query_group_num": 2,
    "padded_vocab_size": 151552, "seq_length": 131072, "rope_ratio": 500, "add_qkv_bias": True,
    "layernorm_epsilon": 1.5625e-7,
}
# fmt: on


def by_layer(shapes):
    """The shapes, but only the total size of each layer's experts, which transformers stacks."""
    experts = Counter()
    for name, shape in shapes.items():
        if ".experts." in name:
            experts[name.partition(".experts.")[0]] += math.prod(shape)
    return {name: shape for name, shape in shapes.items() if ".experts." not in name}, experts


@pytest.mark.parametrize("name", [n for n in PUBLISHED if "quantization_config" in PUBLISHED[n]])
def test_a_model_that_is_published_in_fp8_is_accepted(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    assert choose_backend(read_config(tmp_path), LoadOptions()).backend == "native"


@pytest.mark.parametrize("name", PUBLISHED)
def test_tensors_windows_and_frequencies_are_those_of_transformers(name):
    import torch
    import transformers

    plan = make_plan(build_graph(PUBLISHED[name]))
    config = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name]))
    text = config.get_text_config()
    auto = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = (auto if text is config else transformers.AutoModelForImageTextToText).from_config(
            config
        )
    scalars = ((n, w) for n, w in model.named_buffers() if n.endswith("layer_scalar"))
    weights = (*model.named_parameters(), *scalars)
    shapes = {text_name(n): tuple(w.shape) for n, w in weights if not is_vision_tensor(n)}
    assert by_layer({t.source.name: t.source.shape for t in plan.tensors()}) == by_layer(shapes)
    assert {op.norm.eps for op in plan.linears if op.norm} == {text.rms_norm_eps}

    decoder = model.get_decoder()
    rope, window = type(decoder.rotary_emb)(text), getattr(text, "sliding_window", None)
    kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * len(decoder.layers)
    layers = [pair for pair in zip(decoder.layers, kinds, strict=True) if pair[1] != LINEAR]
    for attention, (layer, kind) in zip(plan.attention_ops, layers, strict=True):
        own = f"{kind}_" if hasattr(rope, f"{kind}_inv_freq") else ""
        frequencies = attention.rope
        np.testing.assert_allclose(frequencies.inv_freq, getattr(rope, f"{own}inv_freq"), 1e-6)
        assert frequencies.factor == pytest.approx(getattr(rope, f"{own}attention_scaling"))
        assert attention.window == ((window or 0) if kind == "sliding_attention" else 0)
        assert attention.scale == pytest.approx(layer.self_attn.scaling)


@pytest.mark.parametrize("name", ["gemma-4-E2B-it", "gemma-4-12B-it", "gpt-oss-20b"])
def test_a_config_means_the_same_once_transformers_has_saved_it(name):
    import transformers

    saved = transformers.AutoConfig.for_model(**copy.deepcopy(PUBLISHED[name])).to_json_string()
    old, new = (make_plan(build_graph(config)) for config in (PUBLISHED[name], json.loads(saved)))
    assert old.attention_ops == new.attention_ops
    assert (old.context, list(old.tensors())) == (new.context, list(new.tensors()))


def test_e2bs_last_20_layers_store_no_kv_and_run_only_for_rows_with_logits():
    plan = make_plan(build_graph(PUBLISHED["gemma-4-E2B-it"]))
    assert [op.layer for op in plan.attention_ops] == [*range(15), *[13, 13, 13, 13, 14] * 4]
    assert sum(isinstance(op, ops.StoreKVOp) for op in plan.layer_ops) == 15
    assert plan.output_row_taps == set(range(15, 36))


def test_the_original_glm_4_9b_is_its_later_edition():
    original = make_plan(build_graph(CHATGLM))
    later = make_plan(build_graph(sizes("glm", 4096, 13696, 40, 32, 2, 151552, rope_theta=5e6)))
    assert [t.shape for t in original.tensors()] == [t.shape for t in later.tensors()]
    assert original.attention_ops[0].rope == later.attention_ops[0].rope


def test_ministral3_ends_where_its_queries_would_be_scaled():
    assert build_graph(PUBLISHED["Devstral-Small-2-24B"]).context == 8192


@pytest.mark.parametrize("kind", ["su", "yarn"])
def test_phi3s_old_names_for_longrope(kind):
    def frequencies(kind):
        rope = {"type": kind, "short_factor": [1.5] * 48, "long_factor": [3.0] * 48}
        longer = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
        config = PUBLISHED["Phi-3-mini-4k-instruct"] | longer | {"rope_scaling": rope}
        return make_plan(build_graph(config)).attention_ops[0].rope

    assert frequencies(kind) == frequencies("longrope")


def gemma(**changed):
    return {"model_type": "gemma3", "text_config": sizes("gemma3_text", 64, 64, 2) | changed}


def e2b(**changed):
    return PUBLISHED["gemma-4-E2B-it"]["text_config"] | changed


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (e2b(use_bidirectional_attention="all"), "use_bidirectional_attention must be null"),
        (e2b(hidden_activation="relu"), "hidden_activation must be gelu"),
        (e2b(num_kv_shared_layers=31), "num_kv_shared_layers must leave out a layer of each"),
        (e2b(num_kv_shared_layers=40), "num_kv_shared_layers must leave out a layer of each"),
        (e2b(vocab_size=262_145), "vocab_size_per_layer_input must be at least"),
        (e2b(global_head_dim=511), "global_head_dim must be even"),
        (e2b(per_layer_config={"00": {"head_dim": 64}}), "per_layer_config must give all global"),
        (e2b(per_layer_config={"34": 512}), "per_layer_config.34 must be an object"),
        (e2b(final_logit_softcapping=0), "final_logit_softcapping must be a positive number"),
        (e2b(enable_moe_block=True), "num_experts .* is missing"),
        (gpt_oss(2, 3), "num_experts_per_tok must be at most the 3 experts"),
        (gpt_oss(2, 4) | {"swiglu_limit": -1}, "swiglu_limit must be a positive number"),
        (gemma(hidden_size="wide"), "text_config.hidden_size must be a positive integer"),
        (gemma(final_logit_softcapping=30.0), "final_logit_softcapping must be null"),
        (gemma(use_bidirectional_attention=True), "use_bidirectional_attention must be false"),
        (gemma(hidden_activation="relu"), "hidden_activation must be gelu"),
        (gemma(layer_types=["full_attention"]), "for each of the 2 layers"),
        (gemma(layer_types=["full_attention", "chunked_attention"]), "layer_types must list"),
        (gemma(sliding_window=0), "sliding_window must be a positive integer"),
        (
            gemma(rope_parameters={"sliding_attention": {"rope_type": "new"}}),
            "text_config.rope_parameters.sliding_attention.rope_type must be one of",
        ),
        (PUBLISHED["phi-4"] | {"partial_rotary_factor": 1.5}, "partial_rotary_factor must"),
        (PUBLISHED["phi-4"] | {"partial_rotary_factor": 0.01}, "partial_rotary_factor must"),
        (CHATGLM | {"rmsnorm": False}, "rmsnorm must be true"),
        (CHATGLM | {"pre_seq_len": 128}, "pre_seq_len must be null"),
        (CHATGLM | {"num_layers": None}, "num_layers .* is missing"),
        ({"model_type": "llava", "text_config": PUBLISHED["phi-4"]}, "'llava' is not supported"),
    ],
)
def test_what_would_compute_something_else_is_refused(config, message):
    with pytest.raises(ModelError, match=message):
        build_graph(config)
