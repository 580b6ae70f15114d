"""LoRA adapters on a real cluster, against one engine in this process."""

import subprocess
import sys

import httpx
import pytest

from tests.batch.jobs import command, rows_of, text_of, write_lines
from tests.cluster.test_on_ray import cluster  # noqa: F401 (a fixture)
from tests.lora.adapters import write_adapter
from tests.lora.test_serving import GREEDY, LOAD, complete, expected
from tests.peers.programs import run_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def test_replicas_and_workers_load_adapters_themselves(cluster, tiny_model, tmp_path):  # noqa: F811
    one, two = (write_adapter(tmp_path / name, seed) for seed, name in enumerate(("one", "two")))
    texts = expected(tiny_model, None, one, two)
    flags = ["--ray", cluster.address, "--lora-modules", f"one={one}"]
    argv = [sys.executable, "-m", "skipstone", "serve", tiny_model, "--replicas", "1", *flags]
    with (
        run_server(
            *argv, "--allowed-lora-dirs", tmp_path, log=tmp_path / "log", env=cluster.env
        ) as url,
        httpx.Client(base_url=url, timeout=300, trust_env=False) as client,
    ):
        assert client.post(LOAD, json={"lora_name": "two", "lora_path": "two"}).status_code == 200
        assert [complete(client, name) for name in (None, "one", "two")] == texts

    bodies = ({"model": name, "prompt": "Hello", **GREEDY} for name in (None, "one"))
    rows = ({"url": "/v1/completions", "body": body} for body in bodies)
    source, output = write_lines(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    subprocess.run(command(tiny_model, source, output, *flags), env=cluster.env, check=True)
    assert list(map(text_of, rows_of(output))) == texts[:2]
