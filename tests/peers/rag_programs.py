"""What the manual says of LangChain's and LlamaIndex's clients, beyond its two examples.

Each function runs after its framework's example, in the peers' Python, and has the example's names.
"""

# ruff: noqa: F821

import os
from importlib.util import find_spec

import openai

TOO_LONG = "harbour " * 300
CUT = {"extra_body": {"truncate_prompt_tokens": -1}}


def refusal(call):
    try:
        call()
    except openai.BadRequestError as error:
        return error.message
    raise AssertionError("it was not refused")


def langchain():
    assert (len(found), len(embeddings.embed_query(QUESTION))) == (3, 384)
    assert 0.5 < best.metadata["relevance_score"] <= 1
    options = {"model": EMBEDDER, "base_url": f"{URL}/v1", "api_key": "none"}
    # LlamaIndex ships the vocabulary that tiktoken would otherwise download.
    [core] = find_spec("llama_index.core").submodule_search_locations
    os.environ["TIKTOKEN_CACHE_DIR"] = f"{core}/_static/tiktoken_cache"
    for text in ("the first day", "Ferry timetables"):  # With ids inside the vocabulary, and not.
        message = refusal(lambda text=text: OpenAIEmbeddings(**options).embed_query(text))
        assert "check_embedding_ctx_length=False" in message
    message = refusal(lambda: embeddings.embed_query(TOO_LONG))
    assert "302" in message
    assert "256" in message
    cutting = OpenAIEmbeddings(**options, check_embedding_ctx_length=False, model_kwargs=CUT)
    assert cutting.embed_query(TOO_LONG) == embeddings.embed_query("harbour " * 254)


def llamaindex():
    assert 0.5 < answer.source_nodes[0].score <= 1
    options = {"model_name": EMBEDDER, "api_base": f"{URL}/v1", "api_key": "none"}
    cutting = OpenAILikeEmbedding(**options, additional_kwargs=CUT)
    assert cutting.get_text_embedding(TOO_LONG) == embeddings.get_text_embedding("harbour " * 254)


def other_clients():
    from langchain_ollama import OllamaEmbeddings
    from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

    vectors = OllamaEmbeddings(model=EMBEDDER, base_url=URL).embed_documents([NOTES[0], TOO_LONG])
    assert vectors == embeddings.get_text_embedding_batch([NOTES[0], "harbour " * 254])
    nodes = index.as_retriever(similarity_top_k=6).retrieve(QUESTION)[::-1]
    tei = TextEmbeddingInference(base_url=URL, top_n=1)
    [node] = tei.postprocess_nodes(nodes, query_str=QUESTION)
    assert (node.text, node.score) == (NOTES[2], answer.source_nodes[0].score)
