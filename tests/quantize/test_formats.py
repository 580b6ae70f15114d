"""q4 and q6 models: their sizes, their embeddings, and drafters beside them."""

from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from skipstone.backends.cpu import load_backend
from skipstone.cache.store import Span
from skipstone.checkpoint.reader import Checkpoint
from skipstone.graph.plan import make_plan
from skipstone.models.architectures import build_graph
from skipstone.quantize.layout import Layout
from tests.backends.cpu.harness import load, mean_kl, native_logits, new_state, random_tokens
from tests.speculate.heads import draft_logits, write_head
from tests.tiny import CONFIG, write_tiny_model

TOKENS = random_tokens(100)
EMBEDDING = "model.embed_tokens.weight"


def test_more_bits_diverge_less(tiny_model):
    exact, q4, q6, q8 = (
        native_logits(tiny_model, TOKENS, kind, threads=1) for kind in ("none", "q4", "q6", "q8")
    )
    assert 0 < 3 * mean_kl(exact, q8) < mean_kl(exact, q6) < mean_kl(exact, q4) / 3 < 0.1


@pytest.mark.parametrize("tied", [False, True])
def test_tokens_are_looked_up_in_codes_whatever_the_last_norm_holds(tmp_path, tied):
    folder = write_tiny_model(tmp_path, dtype="f32", tie_word_embeddings=tied, num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"][:4] = [0, 1e-20, -2, 30]
    save_file(weights, folder / "model.safetensors")
    with load(folder, "q4", threads=1) as backend:
        result = backend.forward([Span(new_state(backend, 301), 0, range(301), 1)], [0])
        assert np.isfinite(backend.head(result.hidden)).all()
        assert (backend.info.weight_bytes == backend.cost.weight_bytes_per_step) == tied
    expected = weights[EMBEDDING]
    errors = np.linalg.norm(result.taps[0] - expected, axis=0) / np.linalg.norm(expected, axis=0)
    assert errors.max() < 0.08


@pytest.mark.parametrize(
    ("hidden", "inner", "layers", "heads", "kv_heads", "gguf_bytes"),
    [(960, 2560, 32, 15, 5, 229e6), (2048, 8192, 24, 32, 32, 990e6)],
)
def test_smollm2_in_q4_is_smaller_than_in_q4_0(hidden, inner, layers, heads, kv_heads, gguf_bytes):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": 49152}
    plan = make_plan(build_graph(CONFIG | sizes | {"tie_word_embeddings": True}))
    layout = Layout(SimpleNamespace(tensors=SimpleNamespace(quantization=None)), plan, "q4")
    assert layout.nbytes + 4e6 < gguf_bytes  # With room for the tokenizer.


@pytest.mark.parametrize("kind", ["head", "model"])
def test_a_drafter_beside_q4_drafts_much_as_beside_q8(tiny_model, q4_folder, tmp_path, kind):
    if kind == "head":  # It shares the target's embedding.
        drafter = write_head(tmp_path / kind)
    else:
        drafter = write_tiny_model(tmp_path / kind, seed=3, num_hidden_layers=1)

    def drafts(model, quantization):
        options = {"quantization": quantization, "drafter": Checkpoint(drafter), "threads": 1}
        with closing(load_backend(Checkpoint(model), **options)) as backend:
            return draft_logits(backend, TOKENS, 40)

    beside_q8 = drafts(tiny_model, "q8")
    for beside_q4 in (drafts(tiny_model, "q4"), drafts(q4_folder, None)):
        assert np.corrcoef(beside_q8.ravel(), beside_q4.ravel())[0, 1] > 0.95
        assert kind == "head" or np.array_equal(beside_q4, beside_q8)
