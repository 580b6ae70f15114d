"""speculators' data preparation, offline generation and client, against the real server."""

import json

import pytest
from safetensors.numpy import load_file

from tests.export.reference import cosines, reference_states
from tests.export.test_flags import vllm_flags
from tests.peers.programs import run_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

LAYERS = [2, 15, 27, 30]
TALKS = [
    ("Name a harbour town.", "Whitby, on the Yorkshire coast."),
    ("What is 6 times 7?", "It is 42."),
    ("Say hello in French.", "Bonjour ! Ça va ?"),
]
CLIENT = """
import json, sys
import openai
from speculators.data_generation.render_client import render_conversation
from speculators.data_generation.vllm_client import generate_hidden_states, wait_for_lock

client = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="EMPTY", max_retries=0)
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
ids = render_conversation(sys.argv[1], messages, add_generation_prompt=False)
paths = []
for item in ({"input_ids": ids}, {"input_ids": ids, "messages": messages}):
    path, _ = generate_hidden_states(client, model, item, max_retries=0)
    wait_for_lock(path + ".lock")
    paths.append(path)
print(json.dumps(paths))
"""


def test_the_states_that_it_collects_match_transformers(speculators, launch, smol_135m, tmp_path):
    exported, data, talks = tmp_path / "exported", tmp_path / "data", tmp_path / "talks.jsonl"
    url = launch(
        smol_135m, "--quantization", "none", "--threads", 1, *vllm_flags(str(exported), LAYERS)
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}

    def run(program, *argv):
        return run_program(speculators / program, *argv, env=offline)

    rows = [
        {"conversations": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]}
        for q, a in TALKS
    ]
    talks.write_text("\n".join(map(json.dumps, rows)))
    prepare = ["--model", smol_135m, "--data", talks, "--render-endpoint", url, "--output", data]
    run("speculators", "prepare-data", *prepare, "--num-preprocessing-workers", 1)
    generate = ["--endpoint", f"{url}/v1", "--preprocessed-data", data]
    run("speculators", "generate-offline-data", *generate, "--validate-outputs", "--fail-on-error")
    assert list(exported.iterdir()) == []

    files = [data / f"hidden_states/hs_{row}.safetensors" for row in range(len(TALKS))]
    files += json.loads(run("python", "-c", CLIENT, url).splitlines()[-1])
    for saved in map(load_file, files):
        expected = reference_states(smol_135m, saved["token_ids"].tolist())[:, LAYERS]
        assert cosines(saved["hidden_states"], expected).min() >= 0.9999
