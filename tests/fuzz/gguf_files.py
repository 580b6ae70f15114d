"""Targets that read GGUF. A damaged file is refused as it is loaded, or else answers."""

import io
from contextlib import suppress

from gguf import GGMLQuantizationType as Type

from skipstone import SkipstoneError
from skipstone.checkpoint.gguf.folder import describe_gguf, gguf_folder
from skipstone.checkpoint.gguf.header import read_header
from tests.checkpoint.gguf.writer import LLAMA, llama_tensors, model_metadata, write_gguf
from tests.fuzz.folders import SMALL, answer
from tests.fuzz.mutate import mutate_bytes

CONFIG = LLAMA | SMALL
ARCHITECTURES = (
    "llama mistral3 qwen2 qwen3 qwen3moe qwen35 qwen35moe phi3 glm4 gemma3 gemma4 gptoss"
)
# What the other families need, so that a file which claims to be one of them is read further.
SETTINGS = {
    "attention.key_length": 16,
    "attention.key_length_swa": 16,
    "attention.sliding_window": 8,
    "attention.sliding_window_pattern": [True, False],
    "expert_used_count": 1,
    "expert_feed_forward_length": 32,
    "expert_shared_feed_forward_length": 32,
    "full_attention_interval": 2,
    "nextn_predict_layers": 0,
    "rope.dimension_count": 16,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 2.0,
    "rope.scaling.original_context_length": 32,
    **{f"ssm.{key}": 2 for key in ("conv_kernel", "group_count", "state_size")},
    **{"ssm.time_step_rank": 4, "ssm.inner_size": 32},
}
VALUES = [None, 0, 1, 2, 3, -1, 2**31 - 1, 0.5, -2.0, 1e38, float("nan"), True, "x", "llama"]
VALUES += ["gemma4", [0], [1, 2], [-1] * 400, [0.5] * 400, ["a"], ["a b"] * 400, [True] * 4]
PARTS = (
    "attn_qkv attn_qkv_gate ssm_out ssm_conv1d ssm_beta_alpha ffn_gate_up_exps ffn_gate_inp_shexp"
)
NAMES = [f"blk.{layer}.{part}.weight" for part in PARTS.split() for layer in (0, 2)]
NAMES += [
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "blk.0.ssm_a",
    "mtp.layers.0.attn_q.weight",
]


def load(file):
    with suppress(SkipstoneError):
        describe_gguf(io.BytesIO(file.read_bytes()), "download")
    with suppress(SkipstoneError):
        return answer(gguf_folder(file), quantization=None)


def gguf_bytes(folder):
    """Damage falls on the header, whose counts and offsets say what is read."""
    metadata, tensors = model_metadata("llama", CONFIG), llama_tensors(CONFIG, Type.Q4_0)
    whole = (file := write_gguf(folder / "bytes.gguf", metadata, tensors)).read_bytes()
    assert load(file)
    end = min(info.start for info in read_header(io.BytesIO(whole), "").tensors.values())

    def case(rng):
        # Most of the header is the vocabulary, so half of the cases spare its middle.
        start, stop = rng.choice([(0, end), (0, end), (0, 600), (end - 1500, end)])
        part = mutate_bytes(rng, whole[start:stop])
        if rng.random() < 0.7:  # A change of length shifts all that follows, and is soon found.
            part = part[: stop - start] + whole[start + len(part) : stop]
        file.write_bytes(whole[:start] + part + whole[stop:])
        load(file)

    return case


def gguf_settings(folder):
    """The file stays valid GGUF, with other settings and other tensors."""
    weights = llama_tensors(CONFIG, Type.Q8_0)

    def case(rng):
        architecture = rng.choice(["llama", *rng.choices(ARCHITECTURES.split(), k=2)])
        experts = 2 * (architecture.endswith(("moe", "oss")) or rng.random() < 0.1)
        metadata = model_metadata(architecture, CONFIG, expert_count=experts, **SETTINGS)
        metadata |= {"general.sampling.temp": 1.0, "tokenizer.ggml.scores": [0.5] * 301}
        tensors = dict(weights)
        if architecture != "llama":  # Only what every family has.
            tensors = {
                name: weights[name] for name in ("token_embd.weight", "blk.0.attn_norm.weight")
            }
        for _ in range(rng.randrange(3)):
            metadata[rng.choice(list(metadata)[1:])] = rng.choice(VALUES)
        for _ in range(rng.randrange(3)):
            tensors[rng.choice([rng.choice(NAMES), *rng.choices(list(tensors))])] = rng.choice(
                [None, *weights.values()]
            )
        load(write_gguf(folder / "settings.gguf", metadata, tensors))

    return case
