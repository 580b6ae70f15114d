"""Published encoders, against sentence-transformers in float32. `-s` prints the figures."""

import inspect
import json
import pydoc_data.topics
import random
import textwrap

import numpy as np
import pytest

import skipstone
from skipstone.checkpoint.hub import resolve_model

pytestmark = pytest.mark.slow

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/xlm-roberta-base",
]
QUERIES = [
    "how do I catch an exception",
    "What does the with statement do?",
    "difference between a list and a tuple",
    "Can a function have default arguments?",
    "format a number with two decimals",
    "who won the 1998 world cup",
]
OTHER_LANGUAGES = [
    "Le train de nuit part à vingt-deux heures et arrive au lever du soleil.",
    "Im Winter friert der See hinter dem Haus manchmal ganz zu.",
    "¿Cuánto cuesta enviar un paquete pequeño a Lima?",
    "Библиотека закрыта по понедельникам.",
    "明天上午的会议改到下午三点。",
    "駅の近くに新しいパン屋ができました。",
    "내일은 비가 올 것 같아요.",
    "أين أقرب محطة للحافلات؟",
    "यह किताब बहुत पुरानी है।",
]
# The shortest texts have the largest errors.
ODD = ["", " ", ".", "?", "no", "the", "Paris", "42", "😀", "ha" * 9, "- " * 30, "0x7f3a9c 1e-9"]


def passages():
    """From Python's language reference, which comes with it. The last three are too long."""
    rng, words = random.Random(0), " ".join(pydoc_data.topics.topics.values()).split()
    lengths = [*(rng.randint(20, 120) for _ in range(30)), 600, 600, 600]
    return [" ".join(words[rng.randrange(len(words) - n) :][:n]) for n in lengths]


def code():
    return [inspect.getsource(each)[:400] for each in (json.dumps, textwrap.dedent, random.Random)]


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def neighbours(vectors):
    return [set(row) for row in np.argsort(-vectors @ vectors.T)[:, 1:11].tolist()]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_q8_keeps_each_vector_and_its_neighbours(name):
    from sentence_transformers import SentenceTransformer

    texts = [*QUERIES, *OTHER_LANGUAGES, *ODD, *passages(), *code()]
    reference = SentenceTransformer(str(resolve_model(name)), device="cpu")
    with skipstone.LLM(name) as model:
        assert model.max_model_len == reference.max_seq_length
        both = np.array([model.embed(texts, truncate=True), reference.encode(texts, batch_size=3)])
    np.testing.assert_allclose(*np.linalg.norm(both, axis=2), rtol=0.02)
    actual, expected = map(unit, both.astype(float))

    cosines = (actual * expected).sum(1)
    # All of E5's or XLM-R's vectors point nearly the same way, which hides errors in a cosine.
    centre = expected.mean(0)
    centred = (unit(actual - centre) * unit(expected - centre)).sum(1)
    kept = np.mean(list(map(len, map(set.intersection, neighbours(actual), neighbours(expected)))))
    print(f"\n{name}: {cosines.mean():.5f}, least {cosines.min():.5f};", end=" ")
    print(f"centred {centred.mean():.5f}, least {centred.min():.5f}; {kept:.2f} of 10 neighbours")
    assert cosines.mean() >= 0.999
    assert cosines.min() >= 0.995
    assert centred.mean() >= 0.999
    assert kept >= 9.5


def test_q8_keeps_a_rerankers_scores():
    from sentence_transformers import CrossEncoder

    name, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [*passages()[:25], *code(), *ODD[1:5]]
    with skipstone.LLM(name) as model:
        actual = np.concatenate([model.score(q, documents, truncate=True) for q in QUERIES])
    reference = CrossEncoder(str(resolve_model(name)), device="cpu")
    expected = reference.predict([(q, document) for q in QUERIES for document in documents])
    correlation, error = np.corrcoef(actual, expected)[0, 1], np.abs(actual - expected).max()
    print(f"\n{name}: correlation {correlation:.5f}, largest error {error:.3f}")
    assert correlation >= 0.999
    assert error < 0.25
