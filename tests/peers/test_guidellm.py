"""guidellm, unchanged, against the real server."""

import json

import pytest

from tests.peers.programs import run_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_gets_the_tokens_that_it_asks_for(peer_env, launch, smol_135m, tmp_path, route):
    bin = peer_env("guidellm", "guidellm==0.8.1", "torch==2.13.0", torch=True)
    options = {
        "--backend": f"kind=openai_http,target={launch(smol_135m)},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    command = [bin / "guidellm", "run", *(word for pair in options.items() for word in pair)]
    run_program(*command, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})

    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert requests["errored"] == requests["incomplete"] == []
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 4
    for request in requests["successful"]:
        assert request["prompt_tokens"] >= 32
        assert request["output"]
        assert request["time_to_first_token_ms"] > 0
