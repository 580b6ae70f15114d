"""The examples of the deployment guide and of the page on batch jobs, on the tiny model."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from skipstone.cli import build_parser
from tests.batch.jobs import rows_of
from tests.docs.pages import ROOT, blocks

DEPLOYMENT, BATCH = ((ROOT / "docs" / name).read_text() for name in ("deployment.md", "batch.md"))


def runnable(page, model):
    """A page's `sh` blocks, on this model. Its `console` blocks need Docker or other machines."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return [block.code.replace(name, str(model)) for block in blocks(page, "sh")]


def shell(script, folder):
    """Its output, and the addresses that its processes listened on. None may outlive it."""
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    env |= {"no_proxy": "127.0.0.1"}
    log, started, listening = folder / "log", set(), set()
    with (
        log.open("w") as out,
        psutil.Popen(
            ["bash", "-ec", script], cwd=folder, env=env, stdout=out, stderr=subprocess.STDOUT
        ) as process,
    ):
        try:
            while process.poll() is None:
                time.sleep(0.5)
                with suppress(psutil.Error):
                    for child in process.children(recursive=True):
                        started.add(child)
                        title = " ".join(child.cmdline())
                        assert "dashboard.py" not in title
                        ports = (c for c in child.net_connections() if c.status == "LISTEN")
                        listening |= {(title, port.laddr.ip) for port in ports}
            _, left = psutil.wait_procs(started, timeout=20)
            assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE]
        finally:
            for each in (process, *started):
                with suppress(psutil.Error):
                    each.send_signal(signal.SIGKILL)
    assert process.returncode == 0, log.read_text(errors="replace")
    return log.read_text(errors="replace"), listening


def test_two_replicas_answer_on_a_private_ray_that_ends_with_them(tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    (script,) = runnable(DEPLOYMENT.replace("8000", port), tiny_model)
    printed, listening = shell(script, tmp_path)
    assert "Replicas 2." in printed
    assert '"object":"chat.completion"' in printed
    assert re.search(r"^vllm:request_success.* 1\.0$", printed, re.MULTILINE)
    assert "Traceback" not in printed
    public = {title for title, ip in listening if not ip.endswith(("127.0.0.1", "::1"))}
    assert len(listening) > 3
    # Ray gives a replica one title while it starts, and another afterwards.
    assert all(re.match(r"ray::.*Replica", title) for title in public), public


def test_the_commands_that_need_other_machines_parse():
    commands = re.findall(r"skipstone (serve Hugging[^&\n]*)", DEPLOYMENT)
    assert len(commands) == 3
    for command in commands:
        assert build_parser(["serve"]).parse_args(shlex.split(command)).model


def test_the_batch_examples(tiny_model, tmp_path):
    *in_process, _ = runnable(BATCH, tiny_model)
    printed, _ = shell("".join(in_process), tmp_path)
    assert [row["error"] for row in rows_of(tmp_path / "replies.jsonl")] == [None] * 3
    assert re.search("^0 (Yes|No)\n1 (Yes|No)$", printed, re.MULTILINE)
    assert (tmp_path / "states/hs_1.safetensors").exists()


@pytest.mark.slow
def test_the_batch_example_on_ray(tiny_model, tmp_path):
    first, *_, on_ray = runnable(BATCH, tiny_model)
    printed, _ = shell(first + on_ray, tmp_path)
    assert "Wrote 3 rows to on-ray.jsonl" in printed
