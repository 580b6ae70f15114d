"""The Hub's refusals and unsupported kinds of model are named, before any weights are fetched."""

import json

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file, save_file

from skipstone import LLM, machine
from skipstone.checkpoint.hub import hub_cache, resolve_model
from skipstone.errors import ModelError, OutOfMemoryError
from tests.checkpoint.mock_hub import REPO
from tests.tiny import write_tiny_model

TOKEN = "hf_" + "k" * 34
# The client wraps an answer differently at each of these.
STEPS = (["info"], ["tree"], ["range", "get"], ["head"], ["get"])
NOT_LISTED = "Access to model owner/tiny is restricted and you are not in the authorized list."
FINE_GRAINED = "Please enable access to public gated repositories in your token settings."
ANSWERS = {
    "gated": (403, {"X-Error-Code": "GatedRepo"}, NOT_LISTED, "is gated.*Ask for access.*whoami"),
    "narrow token": (403, {}, FINE_GRAINED, "denied access.*fine-grained"),
    "bad token": (401, {}, "Invalid credentials in Authorization header", "refused your token"),
    "old token": (401, {}, "User Access Token 'x' is expired", "refused your token.*HF_TOKEN"),
    "disabled": (403, {}, "Access to this resource is disabled.", "no longer offers"),
    "limit": (429, {"Retry-After": "7"}, "Slow down", "limiting your requests.*in 7 seconds"),
    "quota": (429, {"RateLimit": '"api";r=0;t=55'}, "Used up", "in 55 seconds"),
    "outage": (503, {}, "Down for maintenance", r"failed to serve owner/tiny \(503\).*later"),
    "other": (418, {}, "No such service", r"refused \(418\)"),
}


@pytest.fixture
def logged_in(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", TOKEN)


def refusal(model, error=ModelError, **options):
    with pytest.raises(error) as caught:
        LLM(model, threads=1, progress=False, **options)
    return str(caught.value)


@pytest.mark.usefixtures("logged_in")
@pytest.mark.parametrize("answer", ANSWERS)
def test_the_hubs_own_reason_and_the_remedy_are_given_at_every_step(hub, answer):
    status, headers, reason, expected = ANSWERS[answer]
    for refused in STEPS:
        reply = (status, headers | {"X-Error-Message": reason})
        hub.refuse = lambda step, refused=refused, reply=reply: step in refused and reply
        with pytest.raises(ModelError, match=expected) as caught:
            resolve_model(REPO)
        assert reason.rstrip(".") in str(caught.value), refused
        assert "connection" not in str(caught.value)
        assert "spelling" not in str(caught.value)


def test_a_stranger_is_told_to_log_in(hub):
    hub.refuse = lambda step: step in ("range", "get") and (401, {"X-Error-Code": "GatedRepo"})
    assert "then log in with `hf auth login` or set HF_TOKEN" in refusal(REPO)
    hub.refuse = lambda step: (401, {"X-Error-Message": "Invalid username or password."})
    assert "Check the spelling; if the model is private, log in" in refusal(REPO)


def test_a_status_that_the_xet_library_gives_as_text_is_understood(hub, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CAS service error: HTTP status client error (429 Too Many Requests)")

    monkeypatch.setattr(file_download, "http_get", fail)
    assert "limiting your requests" in refusal(REPO)


@pytest.mark.usefixtures("logged_in")
def test_a_reason_stays_one_short_line_of_text_without_the_token(hub):
    hub.refuse = lambda step: (401, {"X-Error-Message": f"\x1b[2J{TOKEN} is bad" + "!" * 5000})
    message = refusal(REPO)
    assert (message.isprintable(), TOKEN in message, len(message) < 700) == (True, False, True)
    assert "is bad" in message


def configured(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


def without_head(name, *extra_files, tied=False):
    def change(folder):
        configured(architectures=[name], tie_word_embeddings=tied)(folder)
        weights = load_file(folder / "model.safetensors")
        del weights["lm_head.weight"]
        if name == "LlamaModel":
            weights = {key.removeprefix("model."): values for key, values in weights.items()}
        save_file(weights, folder / "model.safetensors")
        for file in extra_files:
            (folder / file).write_text('[{"type": "sentence_transformers.models.Pooling"}]')

    return change


def holding_only(*names):
    def change(folder):
        for file in folder.iterdir():
            if file.name not in names:
                file.unlink()
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).touch()

    return change


DECODERS = {
    "is a classifier": ["LlamaForSequenceClassification"],
    "is a token classifier": ["LlamaForTokenClassification"],
    "is a bare backbone ('LlamaModel')": ["LlamaModel"],
    "is an embedding model": ["LlamaForCausalLM", "modules.json"],
}
KINDS = {
    **{cause: without_head(*saved_as) for cause, saved_as in DECODERS.items()},
    "is an encoder ('BertModel')": configured(architectures=["BertModel"], model_type="bert"),
    "is an encoder ('xlm-roberta')": configured(architectures=None, model_type="xlm-roberta"),
    "masked words": configured(architectures=["ModernBertForMaskedLM"], model_type="modernbert"),
    "encoder-decoder": configured(architectures=["T5Model"], is_encoder_decoder=True),
    "speech model": configured(architectures=["WhisperModel"], model_type="whisper"),
    "image model": configured(architectures=["CLIPModel"], model_type="clip"),
    "diffusion pipeline": holding_only("model_index.json", "unet/model.safetensors"),
    "Mistral's or Meta's own layout": holding_only("params.json", "consolidated.safetensors"),
    "ONNX's format": holding_only("config.json", "tokenizer.json", "model.onnx"),
}


@pytest.mark.parametrize("cause", KINDS)
def test_a_model_of_another_kind_is_named_on_the_hub_and_in_a_folder(hub, tmp_path, cause):
    folder = write_tiny_model(tmp_path / "kind", dtype="f32")
    KINDS[cause](folder)
    hub.hold(folder)
    for name in (REPO, str(folder)):
        message = refusal(name, task="generate")
        assert message.startswith(name)
        assert cause in message
        assert "again" not in message
    assert (hub.downloads, hub_cache().exists()) == ([], False)


@pytest.mark.parametrize("cause", DECODERS)
def test_a_decoder_for_another_task_runs_with_a_warning_if_its_head_is_tied(
    hub, tmp_path, caplog, cause
):
    folder = write_tiny_model(tmp_path / "kind", dtype="f32")
    without_head(*DECODERS[cause], tied=True)(folder)
    hub.hold(folder)
    with LLM(str(folder), threads=1, progress=False) as llm:
        assert llm.generate("Hi", max_tokens=1).usage.completion_tokens == 1
    assert [cause in message for message in caplog.messages] == [True]
    resolve_model(REPO)
    assert "model.safetensors" in hub.downloads


@pytest.mark.parametrize(
    "classes", [["LlamaModel"], ["LlamaForSequenceClassification"], None, "LlamaForCausalLM"]
)
def test_a_whole_model_is_not_judged_by_an_odd_label(tmp_path, caplog, classes):
    with LLM(write_tiny_model(tmp_path, architectures=classes), threads=1, progress=False) as llm:
        assert llm.generate("Hi", max_tokens=1).usage.completion_tokens == 1
    assert caplog.messages == []


def test_headers_show_a_missing_misshapen_or_cut_tensor(hub, tmp_path):
    folder = write_tiny_model(tmp_path / "model", dtype="f32")
    weights, file = load_file(folder / "model.safetensors"), folder / "model.safetensors"
    name = "model.layers.2.mlp.up_proj.weight"
    damage = {
        f"has no tensor {name}": lambda: save_file(
            {key: value for key, value in weights.items() if key != name}, file
        ),
        "has the shape [3, 96]": lambda: save_file(weights | {name: np.ones((3, 96), "f4")}, file),
        "truncated or damaged": lambda: file.write_bytes(file.read_bytes()[:-1]),
    }
    for cause, change in damage.items():
        change()
        hub.hold(folder)
        hub.ranged_bytes = 0
        message = refusal(REPO)
        assert cause in message
        assert REPO in message
        assert message.endswith("choose another revision or another model.")
        assert "skipstone-" not in message
        assert (hub.downloads, hub.ranged_bytes < file.stat().st_size / 10) == ([], True)


def test_a_model_too_large_for_the_machine_is_refused_early(hub, monkeypatch):
    monkeypatch.setattr(machine, "total_memory_bytes", lambda: 200_000_000)
    assert "this machine or container has 200 MB" in refusal(REPO, OutOfMemoryError)
    assert hub.downloads == []


def test_the_disk_must_hold_the_packed_weights_too(hub, monkeypatch):
    download = sum(len(hub.files[name]) for name in hub.needed)
    monkeypatch.setattr(machine, "free_disk_bytes", lambda _: download + 1000)
    assert "for its packed weights" in refusal(REPO)
    assert hub.downloads == []
