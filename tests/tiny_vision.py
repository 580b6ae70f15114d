"""Tiny random vision-language models in the Hugging Face format, which transformers loads too.

They are written without PyTorch, and have the same bytes on every machine.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from skipstone.graph.plan import make_plan
from skipstone.models.architectures import build_graph
from tests.models.catalog import QWEN3_5, SHARED_EXPERT, SIZES, WINDOW
from tests.tiny import SPECIAL_TOKENS, tiny_tokenizer

TEXT = SIZES | {"vocab_size": 331, "max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
HIDDEN, INNER, HEADS, LAYERS = 72, 100, 3, 2  # Of the towers. No size is a multiple of 16.
FIRST_ADDED = (
    tiny_tokenizer().get_vocab_size()
)  # The id of a family's first token, its placeholder.

_CONTENT = (
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{% if part['type'] == 'image' %}{{ 'IMAGE' }}"
    "{% elif part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}{% endif %}"
)
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    + _CONTENT
    + "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


@dataclass(frozen=True)
class VisionFamily:
    text: dict  # Its text_config, on top of TEXT.
    config: dict  # The rest of config.json.
    tokens: list[str]  # Added to the tokenizer, the placeholder first.
    image: str  # What its template writes for an image.
    preprocessor: dict
    text_prefix: str
    tower: dict  # The shape of each tensor.
    processor: dict = field(default_factory=dict)
    named_tokens: dict = field(default_factory=dict)


def _layer(name, outputs, *inputs):
    """A norm has no inputs."""
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def _siglip(name, patch, patches):
    shapes = _layer(f"{name}.embeddings.patch_embedding", HIDDEN, 3, patch, patch)
    shapes[f"{name}.embeddings.position_embedding.weight"] = (patches**2, HIDDEN)
    for layer in (f"{name}.encoder.layers.{index}" for index in range(LAYERS)):
        for part in ("q", "k", "v", "out"):
            shapes |= _layer(f"{layer}.self_attn.{part}_proj", HIDDEN, HIDDEN)
        shapes |= _layer(f"{layer}.layer_norm1", HIDDEN) | _layer(f"{layer}.layer_norm2", HIDDEN)
        shapes |= _layer(f"{layer}.mlp.fc1", INNER, HIDDEN)
        shapes |= _layer(f"{layer}.mlp.fc2", HIDDEN, INNER)
    return shapes | _layer(f"{name}.post_layernorm", HIDDEN)


def _qwen_tower(name="model.visual"):
    shapes = _layer(f"{name}.patch_embed.proj", HIDDEN, 3, 2, 4, 4)
    shapes[f"{name}.pos_embed.weight"] = (25, HIDDEN)
    for layer in (f"{name}.blocks.{index}" for index in range(LAYERS)):
        shapes |= _layer(f"{layer}.norm1", HIDDEN) | _layer(f"{layer}.norm2", HIDDEN)
        shapes |= _layer(f"{layer}.attn.qkv", 3 * HIDDEN, HIDDEN)
        shapes |= _layer(f"{layer}.attn.proj", HIDDEN, HIDDEN)
        shapes |= _layer(f"{layer}.mlp.linear_fc1", INNER, HIDDEN)
        shapes |= _layer(f"{layer}.mlp.linear_fc2", HIDDEN, INNER)
    shapes |= _layer(f"{name}.merger.norm", HIDDEN)
    shapes |= _layer(f"{name}.merger.linear_fc1", 4 * HIDDEN, 4 * HIDDEN)
    return shapes | _layer(f"{name}.merger.linear_fc2", TEXT["hidden_size"], 4 * HIDDEN)


_SIGLIP = {
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "patch_size": 4,
}
_HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}


def _smolvlm(kind, tile, scale):
    """Up to 3 by 3 tiles and the whole, of 6 by 6 patches."""
    labels = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    projection = {
        "model.connector.modality_projection.proj.weight": (TEXT["hidden_size"], scale**2 * HIDDEN)
    }
    return VisionFamily(
        text={"model_type": "llama", "rope_theta": 1000.0},
        config={
            "model_type": kind,
            "vision_config": _SIGLIP | {"image_size": tile},
            "scale_factor": scale,
            "image_token_id": FIRST_ADDED,
            "tie_word_embeddings": False,
        },
        tokens=["<image>", "<fake_token_around_image>", "<global-img>", *labels],
        image="<image>",
        preprocessor={"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}},
        processor={"image_seq_len": (6 // scale) ** 2},
        text_prefix="model.text_model.",
        tower=_siglip("model.vision_model", 4, 6) | projection,
    )


def _qwen(kind, settings):
    """From 4 to 40 tokens of 8 by 8 pixels."""
    rope = {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.4,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    }
    vision = {
        "depth": LAYERS,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_heads": HEADS,
        "patch_size": 4,
        "num_position_embeddings": 25,
        "out_hidden_size": TEXT["hidden_size"],
    }
    names = ("image", "vision_start", "vision_end", "video")
    return VisionFamily(
        text={"model_type": f"{kind}_text", "rope_parameters": rope, **settings},
        config={"model_type": kind, "vision_config": vision, "tie_word_embeddings": False}
        | {f"{name}_token_id": FIRST_ADDED + index for index, name in enumerate(names)},
        tokens=["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
        image="<|vision_start|><|image_pad|><|vision_end|>",
        preprocessor={"size": {"shortest_edge": 256, "longest_edge": 2560}, "patch_size": 4},
        text_prefix="model.language_model.",
        tower=_qwen_tower(),
    )


# An image is one tile of 12 by 12 patches and 36 tokens, which is longer than the sliding window.
_GEMMA3 = VisionFamily(
    text={
        "model_type": "gemma3_text",
        "head_dim": 40,
        "query_pre_attn_scalar": 28,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    config={
        "model_type": "gemma3",
        "vision_config": _SIGLIP | {"image_size": 48, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        "tie_word_embeddings": False,  # A tied head with random weights repeats one token.
        "image_token_index": FIRST_ADDED,
        "boi_token_index": FIRST_ADDED + 1,
        "eoi_token_index": FIRST_ADDED + 2,
    },
    tokens=["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
    named_tokens={
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    image="<start_of_image>",
    preprocessor={"size": {"height": 48, "width": 48}},
    processor={"image_seq_length": 36},
    text_prefix="language_model.model.",
    tower=_siglip("vision_tower.vision_model", 4, 12)
    | {
        "multi_modal_projector.mm_soft_emb_norm.weight": (HIDDEN,),
        "multi_modal_projector.mm_input_projection_weight": (HIDDEN, TEXT["hidden_size"]),
    },
)

VISION_FAMILIES = {
    "idefics3": _smolvlm("idefics3", 24, 2),
    "smolvlm": _smolvlm("smolvlm", 26, 3),  # As in the 2.2B, a tile is no whole number of patches.
    "gemma3": _GEMMA3,
    "qwen3_5": _qwen("qwen3_5", QWEN3_5.settings),
    "qwen3_5_moe": _qwen("qwen3_5_moe", QWEN3_5.settings | SHARED_EXPERT),
}

# As in tests/tiny.py: attention is sharp, so that a wrong position shows in the output.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "qkv": 1.5, "o_proj": 0.25, "down_proj": 0.25}
_GAINS |= {"lm_head": 2, "gate": 2, "position_embedding": 6, "pos_embed": 6}


def write_vision_model(name, folder):
    family, folder = VISION_FAMILIES[name], Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = family.config | {"text_config": TEXT | family.text, "dtype": "bfloat16"}
    text = {
        each.source.name: each.source.shape for each in make_plan(build_graph(config)).tensors()
    }
    shapes = {key.replace("model.", family.text_prefix, 1): shape for key, shape in text.items()}
    weights = {key: _draw(key, shape) for key, shape in (shapes | family.tower).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(family.tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    tokens = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    files = {
        "config": config,
        "generation_config": {"bos_token_id": 1, "eos_token_id": 2},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **tokens}
        | {"extra_special_tokens": family.named_tokens},
        "preprocessor_config": _HALVES | family.preprocessor,
        "processor_config": family.processor,
    }
    for stem, value in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(value, indent=2))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("IMAGE", family.image))
    return folder


def _draw(name, shape):
    """From integers, through operations that IEEE 754 defines exactly."""
    stream = hashlib.shake_256(name.encode()).digest(4 * math.prod(shape))
    first, second = np.frombuffer(stream, "<i2").reshape(2, *shape) / 2**15  # From -1 to 1.
    if len(shape) > 1:
        gain = next((_GAINS[part] for part in name.split(".") if part in _GAINS), 1)
        values = (first + second) * (gain * math.sqrt(1.5 / math.prod(shape[1:])))
    elif name.endswith("A_log"):  # Heads that forget at very different rates.
        values = first / 2 + np.arange(shape[0]) * 6 / shape[0] - 5
    else:  # Gemma's and Qwen's language models add 1 to most of their norms' weights.
        adds_one = "language_model" in name and "linear_attn" not in name
        values = first / 2 + (0 if name.endswith("bias") or adds_one else 1)
    return values.astype(np.float32).astype(ml_dtypes.bfloat16)


def picture(width, height, seed=0):
    """An RGB image of coloured blocks under noise, with no symmetry."""
    from PIL import Image

    stream = hashlib.shake_256(f"{seed}".encode()).digest(75 + 3 * width * height)
    colours, noise = np.split(np.frombuffer(stream, np.uint8), [75])
    down, across = (np.arange(side) * 5 // side for side in (height, width))
    blocks = colours.reshape(5, 5, 3)[down][:, across]
    return Image.fromarray(blocks // 4 * 3 + noise.reshape(height, width, 3) // 4)


def reference_model(folder):
    import torch
    from transformers import AutoModelForImageTextToText

    model, report = AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model


def reference_processor(folder):
    """transformers' processor on Pillow. Those for video need torchvision, and are left out."""
    import transformers as t

    kind = json.loads((Path(folder) / "config.json").read_text())["model_type"]
    tokenizer = t.AutoTokenizer.from_pretrained(folder)
    settings = json.loads((Path(folder) / "processor_config.json").read_text())
    options = {key: value for key, value in settings.items() if key.startswith("image_seq")}
    if kind == "gemma3":
        images = t.Gemma3ImageProcessorPil.from_pretrained(folder)
        return t.Gemma3Processor(images, tokenizer, **options)
    if kind in ("idefics3", "smolvlm"):
        images = t.Idefics3ImageProcessorPil.from_pretrained(folder)
        return t.Idefics3Processor(images, tokenizer, **options)

    class Qwen3VLProcessor(t.Qwen3VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    return Qwen3VLProcessor(t.Qwen2VLImageProcessorPil.from_pretrained(folder), tokenizer)


def reference_inputs(folder, messages, images, **options):
    """For transformers' `forward` and `generate`. An image's part is {"type": "image"}."""
    processor = reference_processor(folder)
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    options |= {"return_tensors": "pt", "add_special_tokens": False}
    return dict(processor(text=[text], images=[list(images)] if images else None, **options))
