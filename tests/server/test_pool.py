import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from skipstone.errors import ModelError
from skipstone.server.pool import models
from skipstone.server.pool.catalog import Catalog
from tests.server.fakes import fake_model, says
from tests.server.harness import COMPLETIONS, wait_until

COMMIT = "c" * 40


@pytest.fixture
def shelf(serve, tiny_model, tmp_path, monkeypatch):
    """A Hub cache with the models o/a and o/b. Each loads as a fake that says its letter."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("a", "b", "bert", "cut"):
        root = tmp_path / f"models--o--{name}"
        shutil.copytree(tiny_model, root / "snapshots" / COMMIT)
        (root / "refs").mkdir()
        (root / "refs/main").write_text(COMMIT)
    (tmp_path / f"models--o--bert/snapshots/{COMMIT}/config.json").write_text(
        '{"model_type": "bert"}'
    )
    (tmp_path / f"models--o--cut/snapshots/{COMMIT}/model.safetensors").unlink()
    shelf = SimpleNamespace(loads=[], backends={}, during_load=lambda progress: None)

    def loader(folder, progress, **options):
        letter = folder.parents[1].name[-1]
        shelf.loads.append(letter)
        shelf.during_load(progress)
        model, shelf.backends[letter] = fake_model(script=says(letter))
        return model

    def start(resident=None, allowed=("o/a",), whole_cache=True, **options):
        catalog = Catalog(allowed=allowed, whole_cache=whole_cache, loader=loader)
        return serve(resident, catalog=catalog, **options)

    shelf.serve = start
    return shelf


def says_of(server, name):
    return server.http.post(COMPLETIONS, json={"prompt": "x", "model": name}).json()["choices"][0][
        "text"
    ]


def loaded(server):
    models = server.openai.models.list()
    return {model.id: model.status["value"] == "loaded" for model in models}


def events_of(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


def test_the_runnable_models_in_the_cache_load_once_each_when_named(shelf):
    server = shelf.serve()
    assert loaded(server) == {"o/a": False, "o/b": False}
    assert [says_of(server, name) for name in ("o/b", "o/b@main", f"o/b@{COMMIT}")] == ["b"] * 3
    assert loaded(server) == {"o/a": False, "o/b": True}
    assert server.openai.models.retrieve("o/b").max_model_len == 512
    assert (says_of(server, None), shelf.loads) == ("a", ["b", "a"])


def test_a_request_cannot_choose_a_path_or_a_download(shelf, tiny_model):
    server = shelf.serve()
    for name in (str(tiny_model), "o/absent", "o/cut", "o/a@other", "o/a@../b", "o/a:w.gguf"):
        error = server.refusal(COMPLETIONS, {"prompt": "x", "model": name}, status=404)
        assert error["code"] == "model_not_found"
    assert shelf.loads == []


def test_an_allow_list_shuts_out_the_rest_of_the_cache(shelf):
    server = shelf.serve(allowed=["o/b"], whole_cache=False)
    assert loaded(server) == {"o/b": False}
    server.refusal(COMPLETIONS, {"prompt": "x", "model": "o/a"}, status=404)


def test_loading_streams_its_progress_and_is_shared_with_requests(shelf):
    server, seen = shelf.serve(), threading.Event()
    shelf.during_load = lambda progress: (progress("Packing", 1, 4), seen.wait(60))
    with (
        server.http.stream("POST", "/load_model", json={"model": "o/a"}) as response,
        ThreadPoolExecutor(1) as pool,
    ):
        events = events_of(response)
        packing = next(event for event in events if event["stage"] == "packing")
        waiting = pool.submit(says_of, server, "o/a")
        assert server.http.get("/health").status_code == 200
        seen.set()
        assert list(events) == [{"status": "ready", "model": "o/a", "cached": False}]
        assert (waiting.result(), shelf.loads) == ("a", ["a"])
    assert (packing["status"], packing["progress"]) == ("loading", {"current": 1, "total": 4})
    (again,) = events_of(server.http.post("/load_model", json={"model": "o/a"}))
    assert again["cached"] is True
    assert server.refusal("/load_model", {}, status=422)["param"] == "model"


def test_a_load_that_fails_says_why_and_can_be_tried_again(shelf):
    def fail(progress):
        raise ModelError("It is damaged.")

    server, shelf.during_load = shelf.serve(), fail
    assert "damaged" in server.refusal(COMPLETIONS, {"prompt": "x"})["message"]
    for name, cause in {"o/a": "damaged", "o/absent": "not served", "o/bert": "bert"}.items():
        *_, last = events_of(server.http.post("/load_model", json={"model": name}))
        assert (last["status"], cause in last["message"]) == ("error", True)
    shelf.during_load = lambda progress: None
    assert says_of(server, "o/a") == "a"


def test_an_idle_model_is_unloaded_and_comes_back_but_the_named_one_stays(shelf):
    server = shelf.serve(fake_model()[0], aliases=["other"], idle_timeout_s=0.05)
    says_of(server, "other")
    says_of(server, "o/a")
    wait_until(lambda: shelf.backends["a"].closed)
    server.http.post("/reset")
    assert loaded(server) == {"fake": True, "other": True, "o/a": False, "o/b": False}
    assert (says_of(server, "o/a"), shelf.loads) == ("a", ["a", "a"])


def test_the_resident_model_can_answer_to_any_name_that_no_other_has(shelf):
    server = shelf.serve(fake_model(script=says("resident"))[0], aliases=["*"])
    names = ("claude-opus-4-5", "gpt-5:latest", "o/absent", "o/a", "o/a:latest")
    assert [says_of(server, name) for name in names] == ["resident"] * 3 + ["a"] * 2
    assert loaded(server).keys() == {"fake", "o/a", "o/b"}


def test_a_reset_lets_a_running_request_finish(shelf):
    server = shelf.serve()
    for name in ("o/a", "o/b"):
        says_of(server, name)
    shelf.backends["a"].hold()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(says_of, server, "o/a")
        shelf.backends["a"].wait_for_pass(3)
        assert server.http.post("/reset").json() == {"status": "ok"}
        assert loaded(server) == {"o/a": True, "o/b": False}
        shelf.backends["a"].release()
        assert running.result() == "a"
    wait_until(lambda: shelf.backends["a"].closed)


def test_a_model_makes_room_for_another_only_when_it_is_idle(shelf, monkeypatch):
    monkeypatch.setattr(models, "available_memory_bytes", lambda: models._LOW_MEMORY_BYTES)
    server = shelf.serve()
    says_of(server, "o/a")
    shelf.backends["a"].hold()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(says_of, server, "o/a")
        shelf.backends["a"].wait_for_pass(3)
        error = server.refusal(COMPLETIONS, {"prompt": "x", "model": "o/b"}, status=503)
        shelf.backends["a"].release()
        assert (error["code"], running.result()) == ("out_of_memory", "a")
    assert says_of(server, "o/b") == "b"
    assert loaded(server) == {"o/a": False, "o/b": True}


def test_an_idle_model_goes_early_when_another_program_takes_the_memory(shelf, monkeypatch):
    monkeypatch.setattr(models, "_MEMORY_CHECK_S", 0.01)
    server = shelf.serve()
    says_of(server, "o/a")
    assert loaded(server)["o/a"]
    monkeypatch.setattr(models, "available_memory_bytes", lambda: 0)
    wait_until(lambda: shelf.backends["a"].closed)
