"""Published checkpoints, loaded by name at the default format, against sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModel

from skipstone.checkpoint.hub import resolve_model

pytestmark = pytest.mark.slow

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
]
QUERIES = ["What is the capital of France?", "why do tides happen", "sort a list in python"]
TEXTS = [
    "Paris is the capital of France, and its largest city.",
    "The Moon's gravity pulls on the oceans, which rise and fall about twice a day.",
    "  Call `sorted(items, key=len)`, or `items.sort()` to do it in place.\n",
    "Die Hauptstadt Frankreichs liegt an der Seine.",
    "潮汐是由月球的引力引起的。",
    "Invoice #4471: 3 x 19.99 EUR, due 2031-04-01 🙂",
    "",
    "A baker in Lyon rises before dawn to knead the dough and light the ovens. " * 40,
]


def cosines(found, expected):
    return (found * expected).sum(1) / np.linalg.norm([found, expected], axis=2).prod(0)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_an_embedder(load, name):
    reference = SentenceTransformer(str(resolve_model(name)), device="cpu")
    llm, texts = load(name, quantization=None), [*QUERIES, *TEXTS]
    assert llm.max_model_len == reference.max_seq_length
    found, expected = llm.embed(texts, truncate=True), reference.encode(texts, batch_size=1)
    agreement = cosines(found, expected)
    assert agreement.mean() > 0.999
    assert agreement.min() > 0.995
    np.testing.assert_allclose(*np.linalg.norm([found, expected], axis=2), rtol=0.02)


def test_a_reranker(load):
    name, pairs = "cross-encoder/ms-marco-MiniLM-L6-v2", [(q, t) for q in QUERIES for t in TEXTS]
    expected = CrossEncoder(str(resolve_model(name)), device="cpu").predict(pairs, batch_size=1)
    found = load(name, quantization=None).score(*zip(*pairs, strict=True), truncate=True)
    assert np.corrcoef(found, expected)[0, 1] > 0.999
    assert np.abs(found - expected).max() < 0.5


def test_a_chat_model_that_is_asked_to_embed(smol_135m, load):
    llm, texts = load(smol_135m, task="embed", quantization=None), [*QUERIES, *TEXTS[:6]]
    reference = AutoModel.from_pretrained(smol_135m, dtype=torch.float32)
    with torch.no_grad():
        outputs = [reference(torch.tensor([llm.tokenize(text)])) for text in texts]
    expected = np.stack([output.last_hidden_state[0, -1] for output in outputs])
    assert cosines(llm.embed(texts), expected).min() > 0.995
