"""lm-eval scores a model through the server as it does through transformers."""

import json

import pytest

from tests.peers.programs import run_program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

# The first choice is the right one. Some take several tokens, and some the model gets wrong.
QUESTIONS = [
    ("The capital of France is", ["Paris", "Lisbon", "a small fishing boat"]),
    ("Bees make", ["honey", "marmalade", "wool"]),
    ("Seven times eight is", ["56", "54", "15"]),
    ("Water freezes at", ["zero degrees Celsius", "ninety degrees Celsius", "noon"]),
    ("Auf Deutsch heißt die Flut bei Nacht", ["Nachtflut", "Ebbe", "Frühstück"]),
    ("The third-longest river in Peru is the", ["Putumayo", "Amazon", "Thames"]),
    ("A prime number between 90 and 100 is", ["97", "91", "100"]),
    ("The opposite of hot is", ["cold", "warm", "🦊"]),
]


def write_task(folder):
    rows = [{"question": question, "choices": choices} for question, choices in QUESTIONS]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = {
        "task": "harbour",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (folder / "harbour.yaml").write_text(json.dumps(task))  # JSON is YAML.


def evaluate(lm_eval, folder, name, backend, model_args):
    """The task's scores, and each choice's log-likelihood and whether it is the greedy one."""
    command = [lm_eval, "--model", backend, "--model_args", model_args, "--device", "cpu"]
    command += ["--tasks", "harbour", "--include_path", folder, "--batch_size", "4"]
    command += ["--log_samples", "--output_path", folder / name]
    env = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "datasets")}
    run_program(*command, env=env)
    [results] = (folder / name).rglob("results_*.json")
    [samples] = (folder / name).rglob("samples_*.jsonl")
    scores = json.loads(results.read_text())["results"]["harbour"]
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    answers = [answer for row in rows for answer in row["filtered_resps"]]
    return (
        (scores["acc,none"], scores["acc_norm,none"]),
        [float(likelihood) for likelihood, _ in answers],
        [str(greedy) == "True" for _, greedy in answers],
    )


def test_local_completions_scores_as_the_hf_back_end_does(peer_env, launch, smol_135m, tmp_path):
    lm_eval = peer_env("lm-eval", "lm-eval[api,hf]==0.4.13", torch=True) / "lm_eval"
    write_task(tmp_path)
    scores, likelihoods, greedy = evaluate(
        lm_eval, tmp_path, "hf", "hf", f"pretrained={smol_135m},dtype=float32"
    )
    assert 0 < scores[0] < 1
    assert set(greedy) == {True, False}

    url = launch(smol_135m, "--quantization", "none")
    for tokenizer in ("huggingface", "remote"):  # The second is the server's /tokenize.
        arguments = f"model={smol_135m},base_url={url}/v1/completions,tokenizer_backend={tokenizer}"
        ours = evaluate(lm_eval, tmp_path, tokenizer, "local-completions", arguments)
        assert ours == (scores, pytest.approx(likelihoods, abs=0.01), greedy)
        gap = max(abs(a - b) for a, b in zip(ours[1], likelihoods, strict=True))
        print(f"{tokenizer}: scores {scores}, log-likelihoods within {gap:.2g}")
