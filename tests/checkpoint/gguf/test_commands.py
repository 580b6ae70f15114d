"""What works on a model's folder works on a quantized GGUF file."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from safetensors import safe_open

from skipstone import LLM
from skipstone.bench import machine
from skipstone.cli import main
from skipstone.compat import vllm
from tests.batch.jobs import write_lines
from tests.checkpoint.gguf.writer import LLAMA, write_llama
from tests.tiny import write_tiny_model

PROMPT = "Hello the apple pie and the apple pie and the"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("gguf") / "tiny.gguf", kind=Type.Q4_0)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives what a command printed, or its error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "_READ_BYTES", 1 << 24)

    def run(*arguments, fails=False):
        status, output = main([*map(str, arguments), "--threads", "1"]), capsys.readouterr()
        assert status == fails, output.err
        return output.err if fails else output.out

    return run


def generate(model, speculate):
    with LLM(model, speculate=speculate, threads=1, progress=False) as llm:
        return llm.generate(PROMPT, max_tokens=40, temperature=0, ignore_eos=True, logprobs=1)


def test_a_gguf_file_drafts_for_another(file, tmp_path):
    drafter = write_llama(tmp_path / "drafter.gguf", kind=Type.Q8_0)
    assert generate(file, str(drafter)).choices == generate(file, "off").choices


def test_the_originals_tokenizer_may_be_named_beside_it_as_in_vllm(file, caplog):
    llm = vllm.LLM(str(file), tokenizer="owner/original")
    params = vllm.SamplingParams(max_tokens=40, temperature=0, ignore_eos=True)
    [reply] = llm.generate(PROMPT, params)
    llm.llm_engine.shutdown()
    assert reply.outputs[0].text == generate(file, "off").choices[0].text
    assert "holds its own tokenizer" in caplog.text


@pytest.mark.slow
def test_a_drafter_is_trained_on_its_own_codes(file, tmp_path):
    from tests.train.runs import run, write_prompts

    report = run(file, tmp_path / "out", write_prompts(tmp_path / "prompts.jsonl", 24))
    assert report["quantization"] == "Q4_0"
    assert generate(file, str(tmp_path / "out")).choices == generate(file, "off").choices


def test_a_batch_job_exports_states_and_resumes_only_on_the_same_weights(command, tmp_path):
    file = write_llama(tmp_path / "m.gguf", kind=Type.Q4_0)
    write_lines(tmp_path / "in.jsonl", [{"prompt": PROMPT}])
    job = ["batch", file, "in.jsonl", "out.jsonl", "--max-tokens", 2, "--hidden-states-dir", "hs"]
    command(*job)
    [states] = tmp_path.glob("hs/*.safetensors")
    with safe_open(states, "numpy") as exported:
        assert exported.metadata()["quantization"] == "Q4_0"
    write_llama(file, tensors={"output_norm.weight": np.ones(96, "f4")}, kind=Type.Q4_0)
    assert "model" in command(*job, fails=True)


def test_quality_is_measured_against_the_float_model(command, file, tmp_path):
    original = write_tiny_model(tmp_path / "original", **LLAMA, dtype="f32")
    finer = write_llama(tmp_path / "finer.gguf", kind=Type.Q8_0)
    (tmp_path / "text").write_text(" ".join(f"{n} and the apple {n * n}," for n in range(100)))
    bench = [
        "bench",
        "quality",
        file,
        "--text",
        "text",
        "--context",
        128,
        "--tokens",
        128,
        "--json",
    ]
    assert "is quantized to Q4_0, so it cannot be the reference" in command(*bench, fails=True)
    report = json.loads(command(*bench, "--reference-model", original, "--quantized", finer))
    coarse, fine = report["results"]
    assert (coarse["engine"], fine["engine"]) == ("Skipstone Q4_0", "Skipstone finer.gguf")
    assert 0 < 10 * fine["kl"] < coarse["kl"] < 0.5


def test_a_comparison_runs_every_workload_in_its_own_format(command, file):
    printed = command("bench", file, "--workloads", "streams-8", "--rounds", 1, "--json")
    [speed] = json.loads(printed)["models"][0]["speeds"]
    assert (speed["workload"], speed["format"]) == ("streams-8", "Q4_0")
