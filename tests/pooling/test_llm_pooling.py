"""`LLM.embed` and `LLM.score`: their arguments, their errors, and the same bits in any batch."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from skipstone import LLM, ConfigError, EngineError, RequestError, _core
from skipstone.load_options import LoadOptions
from skipstone.pooling.loading import load_pooler
from skipstone.pooling.requests import EmbedRequest
from tests.tiny_pooling import TEXTS, WIDTH, write_decoder_embedder


@pytest.fixture
def embedder(embedder_folder, load):
    return load(embedder_folder)


@pytest.fixture
def reranker(reranker_folder, load):
    return load(reranker_folder)


def test_one_text_gives_a_vector_and_a_list_gives_a_matrix(embedder):
    matrix, ids = embedder.embed(TEXTS), embedder.tokenize(TEXTS[0])
    assert (matrix.shape, matrix.dtype) == ((len(TEXTS), WIDTH), np.float32)
    for one in (TEXTS[0], ids, np.array(ids)):
        assert np.array_equal(embedder.embed(one), matrix[0])
    for many in (iter(TEXTS), np.array(TEXTS), [ids, *TEXTS[1:]]):
        assert np.array_equal(embedder.embed(many), matrix)
    assert embedder.embed([]).shape == (0, WIDTH)
    assert np.linalg.norm(embedder.embed("")) == pytest.approx(1)
    assert np.linalg.norm(embedder.embed("a", normalize=False)) > 2
    assert embedder.detokenize(ids, skip_special_tokens=True) == TEXTS[0]


def test_a_query_goes_with_every_document_or_with_its_own(embedder, reranker):
    for llm in (embedder, reranker):
        scores = llm.score("the cat", TEXTS)
        assert np.array_equal(llm.score(["the cat"] * len(TEXTS), TEXTS), scores)
        assert np.array_equal(llm.score("the cat", TEXTS[1]), scores[1:2])
        assert llm.score("the cat", []).shape == (0,)
        with pytest.raises(RequestError, match="2 queries for 5 documents"):
            llm.score(["a", "b"], TEXTS)


@pytest.mark.parametrize("quantization", ["q8", "none"])
def test_the_bits_depend_on_no_batch_thread_count_or_instruction_set(
    embedder_folder, reranker_folder, load, monkeypatch, quantization
):
    def answers(together, threads):
        embedder, reranker = (
            load(folder, threads=threads, quantization=quantization)
            for folder in (embedder_folder, reranker_folder)
        )
        calls = (
            lambda texts: embedder.embed(texts, dimensions=33),
            lambda texts: embedder.score("pie", texts),
            lambda texts: reranker.score("pie", texts),
        )
        batches = [TEXTS] if together else [[text] for text in TEXTS]
        with ThreadPoolExecutor(3) as pool:
            return [np.concatenate(list(pool.map(call, batches))).tobytes() for call in calls]

    expected = answers(True, 1)
    for isa in _core.supported_isas():
        monkeypatch.setenv("SKIPSTONE_ISA", isa)
        assert answers(False, 3) == expected, isa


def test_the_async_forms(embedder, reranker):
    async def main():
        calls = embedder.aembed("a", dimensions=3), reranker.ascore("a", TEXTS, activation=False)
        return await asyncio.gather(*calls)

    vector, scores = asyncio.run(main())
    assert np.array_equal(vector, embedder.embed("a", dimensions=3))
    assert np.array_equal(scores, reranker.score("a", TEXTS, activation=False))


def test_a_long_text_is_an_error_with_both_lengths_unless_it_may_be_cut(embedder, reranker):
    assert embedder.embed("a " * 98).shape == (WIDTH,)
    with pytest.raises(RequestError, match=r"text at index 1 has 101 tokens.* is 100 tokens"):
        embedder.embed(["a", "a " * 99])
    with pytest.raises(RequestError, match=r"pair at index 2 has 204 tokens.* is 160 tokens"):
        reranker.score("a", ["a", "a", "a " * 200])
    with pytest.raises(RequestError, match="pair at index 2 has 204 tokens"):
        embedder.score("a", ["a", "a", "a " * 200])
    expected = embedder.embed("a " * 8)
    for text in ("a " * 200, embedder.tokenize("a " * 200)):
        assert np.array_equal(embedder.embed(text, truncate=10), expected)


def test_max_model_len_goes_up_to_the_context(embedder_folder, load):
    assert [load(embedder_folder, max_model_len=n).max_model_len for n in (9, 160)] == [9, 160]
    assert load(embedder_folder, max_model_len=160).embed("a " * 158).shape == (WIDTH,)
    with pytest.raises(ConfigError, match="at most 160"):
        load(embedder_folder, max_model_len=161)


REFUSED = {
    r"index 1 has half of a surrogate pair, U\+D800": (["a", "b\ud800"], {}),
    "`prompt` has half of a surrogate": ("a", {"prompt": "\udc00"}),
    "`prompt` has 100000 characters": ("a", {"prompt": "a" * 100_000}),
    "prompt has 100 tokens.*length of 100": ("a", {"prompt": "a " * 100, "truncate": True}),
    "`prompt` must be text": ("a", {"prompt": 3}),
    "index 0 is neither.*from 0 to 210": ([[5, 211]], {}),
    "index 1 is neither": ([[5], [-1]], {}),
    "index 2 must be text, not NoneType": (["a", "b", None], {}),
    "index 1 must be text, not float": (["a", float("nan")], {}),
    "index 0 must be text, not bytes": ([b"a"], {}),
    "index 1 has no tokens": (["a", []], {}),
    "must be a text or a list": (b"bytes", {}),
    "no prompt named 'title'.*'query', 'passage'": ("a", {"prompt_name": "title"}),
    "not both": ("a", {"prompt": "a", "prompt_name": "query"}),
    "from 1 to this model's 72, not 73": ("a", {"dimensions": 73}),
    "not 0": ("a", {"dimensions": 0}),
    "`normalize` must be True or False": ("a", {"normalize": "no"}),
    "this model's 100 tokens, not to 101": ("a", {"truncate": 101}),
    "no room for text beside the 2": ("a", {"truncate": 1}),
    "no room for text": ("a", {"truncate": 2}),
    "`truncate` must be": ("a", {"truncate": "yes"}),
    "no option `batch_size`": ("a", {"batch_size": 2}),
}


def test_a_bad_request_names_its_fault(embedder, reranker):
    for message, (texts, options) in REFUSED.items():
        with pytest.raises(RequestError, match=message):
            embedder.embed(texts, **options)
    with pytest.raises(RequestError, match="pair at index 1 must be text, not NoneType"):
        reranker.score("a", ["b", None])
    with pytest.raises(RequestError, match="no place for an `instruction`"):
        reranker.score("a", "b", instruction="Be fair.")


def test_a_table_is_not_taken_for_the_names_of_its_columns(embedder):
    table = pytest.importorskip("pandas").DataFrame({"text": TEXTS})
    np.testing.assert_array_equal(embedder.embed(table["text"]), embedder.embed(TEXTS))
    with pytest.raises(RequestError, match="`texts` is a whole table"):
        embedder.embed(table)
    with pytest.raises(RequestError, match="`documents` is a whole table"):
        embedder.score("a", table)


def test_a_pass_shows_the_watchdog_its_progress(embedder_folder, tmp_path):
    for folder in (embedder_folder, write_decoder_embedder(tmp_path)):
        with closing(load_pooler(folder, LoadOptions(threads=1, quantization="none"))) as pooler:
            before = pooler.ops_started()
            pooler.run(pooler.prepare(EmbedRequest(texts=["a"])).texts)
            assert pooler.ops_started() > before


def test_a_call_for_another_kind_of_model_says_what_this_one_is(
    embedder, reranker, tiny_model, tmp_path, load
):
    headless = load(write_decoder_embedder(tmp_path, tied=False))
    for llm, advice in ((embedder, "`embed`"), (reranker, "`score`"), (headless, "`embed`")):
        for call in (llm.generate, llm.stream, llm.hidden_states):
            with pytest.raises(RequestError, match=f"generates no text. Call {advice}"):
                call("a")
    with pytest.raises(RequestError, match="is a reranker"):
        reranker.embed("a")
    with pytest.raises(RequestError, match=r"generates text.*`task`"):
        load(tiny_model).embed("a")
    with pytest.raises(RequestError, match="index 0 has no tokens"):
        load(tiny_model, task="embed").embed("")


def test_options_for_generating_are_harmless_and_other_back_ends_are_refused(
    embedder, embedder_folder, load
):
    other = load(embedder_folder, kv_cache_tokens=32, kv_cache_dtype="int8", speculate="off")
    assert np.array_equal(other.embed(TEXTS), embedder.embed(TEXTS))
    with pytest.raises(ConfigError, match="only the native back end"):
        load(embedder_folder, backend="torch")
    with pytest.raises(ConfigError, match="`task` must be"):
        load(embedder_folder, task="classify")


def test_closing_or_dropping_it_stops_its_thread(embedder_folder):
    with LLM(embedder_folder, threads=1, progress=False) as llm:
        llm.embed("a")
    with pytest.raises(EngineError, match="closed"):
        llm.embed("a")
    llm = LLM(embedder_folder, threads=1, progress=False)
    pooler = weakref.ref(llm._pooling.pooler)
    del llm
    gc.collect()
    assert pooler() is None or not pooler().alive
