"""The target that reads LoRA adapters, in both of the ways in which they are used."""

from contextlib import suppress

import numpy as np

from skipstone import LLM, EngineError, SkipstoneError
from tests.fuzz.folders import SMALL, answer, damaged
from tests.lora.adapters import PREFIX, adapter_tensors, write_adapter
from tests.tiny import write_tiny_model


def adapters(folder):
    """A damaged adapter is refused or answers, and never changes what the base says."""
    base = write_tiny_model(folder / "base", **SMALL)
    tensors = adapter_tensors(**SMALL)
    plain = write_adapter(
        folder / "plain",
        tensors=tensors,
        target_modules=[
            "q_proj",
            "k_proj",
            "v_proj",
            "o_proj",
            "gate_proj",
            "up_proj",
            "down_proj",
            "lm_head",
        ],
        exclude_modules=[],
        layers_to_transform=None,
        init_lora_weights=True,
        use_rslora=True,
    )
    extras = {
        name.replace("B.weight", "magnitude_vector"): np.ones(len(tensor), "f4")
        for name, tensor in tensors.items()
        if "lora_B" in name
    }
    extras[f"{PREFIX}model.norm.weight"] = np.ones(32, "f4")
    extras[f"{PREFIX}model.embed_tokens.token_adapter.trainable_tokens_delta"] = np.ones(
        (2, 32), "f4"
    )
    rich = write_adapter(
        folder / "rich",
        tensors=tensors | extras,
        use_dora=True,
        modules_to_save=["norm"],
        trainable_token_indices=[5, 6],
        rank_pattern={"q_proj": 4},
        alpha_pattern={r"0\.mlp\..*": 2},
        peft_version="0.19.0",
    )
    assert answer(f"{base}+{plain}")
    assert answer(f"{base}+{rich}")

    def case(rng):
        source = rng.choice([plain, plain, rich])
        adapter = damaged(rng, source, folder / "adapter", ["*.json", "*.safetensors"])
        answer(f"{base}+{adapter}")
        with LLM(base, threads=1, kv_cache_tokens=64, progress=False) as llm:
            right = llm.generate([5, 6], max_tokens=2, temperature=0, logprobs=1).choices
            with suppress(SkipstoneError):
                try:
                    llm.generate([5, 6], max_tokens=2, adapter=adapter)
                except EngineError as error:  # Finite weights can still overflow.
                    assert "logit that is a number" in str(error)  # noqa: PT017
            assert llm.generate([5, 6], max_tokens=2, temperature=0, logprobs=1).choices == right

    return case
