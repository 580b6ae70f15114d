"""Models in Ollama's store: each layer is honoured or named, and the store is only read."""

import json
import re
from pathlib import Path

import pytest

from skipstone import LLM
from skipstone.checkpoint.hub import fetch, ollama, resolve_model
from skipstone.errors import ModelError, RequestError
from skipstone.loaded import load_model
from tests.checkpoint.stores import answer, contents, write_gguf

GO_TEMPLATE = "{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}"


@pytest.fixture
def weights(gguf_files):
    return gguf_files / "tiny-Q4_0.gguf"


def chat_prompt(name, *roles):
    with LLM(name, threads=1, progress=False) as llm:
        reply = llm.chat([{"role": role, "content": "Hi"} for role in roles], max_tokens=1)
        turns = llm.detokenize(reply.prompt_token_ids).split("<|im_end|>\n")[:-1]
    return [turn.removeprefix("<|im_start|>") for turn in turns]


@pytest.mark.parametrize(
    ("path", "names"),
    {
        "registry.ollama.ai/library/tiny/latest": ["tiny", "Tiny:LATEST", "library/tiny"],
        "registry.ollama.ai/me/tiny/1b-q4_0": ["me/tiny:1b-q4_0"],
        "hf.co/Owner/Tiny-GGUF/Q4_0": ["hf.co/owner/tiny-gguf:q4_0"],
    }.items(),
)
def test_a_name_leads_to_its_blob_and_the_store_is_unchanged(ollama_store, weights, path, names):
    ollama_store.add(path, model=weights, license="MIT")
    before = contents(ollama_store.folder)
    assert answer(f"ollama:{names[0]}") == answer(weights)
    assert len({resolve_model(f"ollama:{name}") for name in names}) == 1
    assert contents(ollama_store.folder) == before


def test_the_users_store_comes_before_the_services(ollama_store, weights, tmp_path, monkeypatch):
    ollama_store.add(model=weights)
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(ollama, "SERVICE_STORE", str(ollama_store.folder))
    assert fetch("ollama:tiny").is_relative_to(ollama_store.folder)
    ollama_store.folder = tmp_path / ".ollama/models"
    ollama_store.add(model=weights)
    assert fetch("ollama:tiny").is_relative_to(tmp_path / ".ollama")


def test_parameters_are_the_defaults_and_the_rest_are_named(ollama_store, weights, caplog):
    params = {"temperature": 0.25, "top_k": 7, "top_p": 0.5, "min_p": 0.1, "repeat_penalty": 1.5}
    params |= {"stop": ["<|im_start|>", "USER:"], "num_ctx": 64, "\x1b[2J": 1}
    ollama_store.add(model=weights, params=params, template=GO_TEMPLATE, projector="eyes")
    model = load_model("ollama:tiny", threads=1)
    model.close()
    resolve_model("ollama:tiny")
    found = model.defaults
    assert (found.temperature, found.top_k, found.top_p, found.min_p) == (0.25, 7, 0.5, 0.1)
    assert (found.repetition_penalty, found.stop) == (1.5, ("USER:",))
    assert {1, 2} <= found.eos_token_ids
    assert [line for line in caplog.messages if line.startswith("ollama:")] == [
        "ollama:tiny:latest uses its Jinja chat template, not Ollama's TEMPLATE.",
        r"ollama:tiny:latest runs without its parameter 'num_ctx', parameter '\x1b[2J', layer "
        "'projector'.",
    ]


def test_a_stop_ends_the_reply_and_a_new_modelfile_takes_effect(ollama_store, weights):
    def reply():
        with LLM("ollama:tiny", threads=1, progress=False) as llm:
            return llm.generate("Hello", max_tokens=40).choices[0].text

    ollama_store.add(model=weights, params={"temperature": 0})
    whole = reply()
    stop = re.search("[A-Za-z]", whole[2:])[0]
    ollama_store.add(model=weights, params={"temperature": 0, "stop": [stop]})
    assert reply() == whole.partition(stop)[0] != whole


def test_system_and_messages_open_a_chat_unless_it_has_its_own_system(ollama_store, weights):
    shown = [{"role": "user", "content": "Ahoy?"}, {"role": "assistant", "content": "Arr."}]
    ollama_store.add(model=weights, system="Be a {{ pirate }}.", messages=shown)
    rest = ["user\nAhoy?", "assistant\nArr.", "user\nHi"]
    assert chat_prompt("ollama:tiny", "user") == ["system\nBe a {{ pirate }}.", *rest]
    assert chat_prompt("ollama:tiny", "system", "user") == ["system\nHi", *rest]


def test_a_file_without_a_jinja_template_says_so(ollama_store, tmp_path, caplog):
    (bare,) = write_gguf(tmp_path / "bare.gguf", template=None)
    ollama_store.add(model=bare, template=GO_TEMPLATE)
    assert answer("ollama:tiny") == answer(bare)
    assert re.search("no Jinja chat template.*Go templates.*--chat-template", caplog.text)
    with pytest.raises(RequestError, match="no chat template"):
        chat_prompt("ollama:tiny", "user")


def test_what_would_be_another_model_is_refused_by_name(ollama_store, weights):
    cases = {
        "has an ADAPTER": {"model": weights, "adapter": "low rank"},
        "Ollama's cloud": {},
        "a form other than GGUF": {"tensor": "one tensor"},
        "parameters are not a JSON object": {"model": weights, "params": [1]},
        "`temperature` must be.*Modelfile": {"model": weights, "params": {"temperature": "hot"}},
        "a message lacks its role": {"model": weights, "messages": [{"content": "x"}]},
    }
    for cause, layers in cases.items():
        ollama_store.add(**layers)
        with pytest.raises(ModelError, match=cause):
            answer("ollama:tiny")
    ollama_store.add(model=weights)
    fetch("ollama:tiny").unlink()
    with pytest.raises(ModelError, match=r"weights are missing.*`ollama pull tiny:latest`"):
        resolve_model("ollama:tiny")


def test_a_digest_never_leads_out_of_the_store(ollama_store, weights):
    manifest = ollama_store.add(model=weights)
    fields = json.loads(manifest.read_text())
    valid = fields["layers"][0]["digest"]
    for digest in (str(weights), f"sha256:../../..{weights}", f"{valid}/../x", f"{valid}\n", 5):
        fields["layers"][0]["digest"] = digest
        manifest.write_text(json.dumps(fields))
        with pytest.raises(ModelError, match="lacks a media type or a SHA-256 digest"):
            fetch("ollama:tiny")


def test_a_name_that_is_not_there_says_what_is(hub, ollama_store, weights, monkeypatch):
    with pytest.raises(ModelError, match=r"has no models in .*OLLAMA_MODELS"):
        fetch("ollama:tiny")
    for path in ("a/latest", "tiny/3b"):
        ollama_store.add(f"registry.ollama.ai/library/{path}", model=weights)
    with pytest.raises(ModelError, match="name one of ollama:tiny:3b, ollama:a:latest"):
        fetch("ollama:tiny")
    with pytest.raises(ModelError, match="write ollama:tiny:3b"):
        fetch("tiny:3b")
    assert hub.requests == []
    ollama_store.add("hf.co/o/r/Q4_0", model=weights)
    with pytest.raises(ModelError, match=r"of this name: write ollama:hf\.co/o/r:Q4_0"):
        fetch("hf.co/o/r:Q4_0")

    def forbidden(*_):
        raise PermissionError

    monkeypatch.setattr(Path, "iterdir", forbidden)
    with pytest.raises(ModelError, match=r"You may not read Ollama's store.*usermod"):
        fetch("ollama:tiny")
