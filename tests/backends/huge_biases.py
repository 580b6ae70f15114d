"""A tiny Qwen2 with biases as large as the published models have in their first layer."""

from safetensors.numpy import load_file, save_file

from tests.tiny import write_tiny_model

HEAD_DIM = 64


def write_biased_model(folder, size=255.0, **overrides):
    """In one layer, Q.K is near `size` squared, in the dimension that RoPE turns slowest."""
    settings = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6}
    write_tiny_model(folder, head_dim=HEAD_DIM, attention_bias=True, **settings | overrides)
    weights = load_file(file := folder / "model.safetensors")
    weights = {name: w for name, w in weights.items() if not name.endswith("o_proj.bias")}
    for name in ("q_proj", "k_proj"):
        for part, value in (("bias", size), ("weight", 0)):
            tensor = weights[f"model.layers.0.self_attn.{name}.{part}"]
            tensor[HEAD_DIM // 2 - 1 :: HEAD_DIM] = value
    save_file(weights, file, {"format": "pt"})
    return folder
