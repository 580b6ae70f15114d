"""A client that reads replies by MTPLX's rules. MTPLX's own is not in its package."""

import json
import urllib.error
import urllib.request

import pytest

pytestmark = pytest.mark.slow

FIGURES = [
    *("ttft_s", "new_prefill_tokens", "prefill_tok_s", "prefill_elapsed_s", "prompt_eval_time_s"),
    *("decode_tok_s", "tok_s", "active_memory_bytes"),
]
QUESTION = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 8,
}
# What MTPLX's own benchmark runners add.
RUNNER = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "top_k": 20,
    "top_p": 0.95,
    "enable_thinking": True,
    "metadata": {"client": "aime"},
}


def complete(url, payload, headers):
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(payload).encode(),
        {"Content-Type": "application/json", **headers},
    )
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=600) as response:
        if payload.get("stream"):
            *lines, done = (line[5:].strip() for line in response if line.startswith(b"data:"))
            assert done == b"[DONE]"
        else:
            lines = [response.read()]
    result = {"content": ""}
    for chunk in map(json.loads, lines):
        result |= {key: chunk[key] for key in ("model", "usage", "mtplx_stats") if chunk.get(key)}
        for choice in chunk["choices"]:
            result["content"] += choice.get("message", choice.get("delta")).get("content") or ""
            result["finish_reason"] = choice["finish_reason"] or result.get("finish_reason")
    return result


def test_every_figure_is_a_number_whether_or_not_it_streams(launch, smol_135m):
    url = launch(smol_135m, "--api-key", "k", "--served-model-name", "smol")
    results = [
        complete(url, QUESTION, {"Authorization": "Bearer k"}),
        complete(url, QUESTION | {"stream": True}, {"x-api-key": "k"}),
        complete(url, QUESTION | RUNNER, {"Authorization": "Bearer k"}),
    ]
    assert "Paris" in results[0]["content"]
    for result in results:
        assert result["content"] == results[0]["content"]
        assert (result["model"], result["finish_reason"]) == ("smol", "length")
        assert result["usage"]["completion_tokens"] == 8
        assert all(result["mtplx_stats"][name] > 0 for name in FIGURES)
        assert result["mtplx_stats"]["cache_memory_bytes"] >= 0

    with pytest.raises(urllib.error.HTTPError) as refused:
        complete(url, QUESTION, {})
    with refused.value as response:
        assert (response.status, b"API key" in response.read()) == (401, True)
