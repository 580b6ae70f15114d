import pytest

from tests.peers.programs import run_program
from tests.tiny import write_tiny_model
from tests.tiny_encoders import write_tiny_encoder
from tests.tiny_pooling import write_embedder

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


def test_nothing_made_from_the_openapi_document_is_a_server_error(peer_env, launch, tmp_path):
    program = peer_env("schemathesis", "schemathesis==4.*") / "schemathesis"
    models = [
        write_tiny_model(tmp_path / "model"),
        write_embedder(tmp_path / "embedder"),
        write_tiny_encoder(tmp_path / "reranker", labels=1),
    ]
    url = launch(*models, "--max-model-len", 64, "--threads", 1)
    options = f"--checks {CHECKS} --phases examples,coverage,fuzzing --max-examples 50 --seed 0"
    flags = [*options.split(), "--suppress-health-check=all"]
    run_program(program, "run", f"{url}/openapi.json", *flags, cwd=tmp_path)
    log = (tmp_path / "server.log").read_text()
    assert "Traceback" not in log  # A stream that fails has sent its 200 already.
    assert log.count("POST /v1/completions 200") > 10
    for path in ("/v1/embeddings", "/api/embed", "/embed", "/v1/rerank", "/v1/score"):
        assert f"POST {path} 200" in log
