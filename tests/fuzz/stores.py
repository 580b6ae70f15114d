"""Targets for what names a model's files: Ollama's manifests, and the record of downloads."""

import json
import os
import shutil
from contextlib import suppress
from unittest import mock

from skipstone import SkipstoneError
from skipstone.checkpoint.hub import fetch
from skipstone.checkpoint.hub.record import RECORD
from skipstone.manage.inventory import stored_models
from skipstone.manage.removal import remove
from skipstone.manage.status import status_of
from tests.checkpoint.stores import OllamaStore, contents, write_gguf
from tests.fuzz.folders import answer
from tests.fuzz.mutate import mutate_bytes, mutate_file
from tests.samples.write import FILES, lay_out_download


def stores_in(folder):
    names = {"HF_HUB_CACHE": "hub", "OLLAMA_MODELS": "ollama", "SKIPSTONE_CACHE": "cache"}
    return mock.patch.dict(os.environ, {key: str(folder / name) for key, name in names.items()})


def ollama_manifests(folder):
    """A damaged manifest or layer is refused or answers, and leads to no file outside `blobs`."""
    (weights,), store = write_gguf(folder / "tiny.gguf"), OllamaStore(folder / "ollama")
    layers = {
        "params": {"temperature": 0.5, "top_k": 5, "repeat_penalty": 1.1, "stop": ["<|im_start|>"]},
        "messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}],
    }
    manifest = store.add(model=weights, system='"Be brief."', template='"{{ .Prompt }}"', **layers)
    blobs = [blob for blob in sorted(store.folder.glob("blobs/*")) if blob.stat().st_size < 1000]
    whole = {file: file.read_bytes() for file in (manifest, *blobs)}
    with stores_in(folder):
        assert answer("ollama:tiny", kv_cache_tokens=256)

    def case(rng):
        for file, data in whole.items():
            file.write_bytes(data)
        mutate_file(rng, rng.choice([manifest, rng.choice(blobs)]))
        with stores_in(folder):
            for model in stored_models():
                status_of(model)
                assert all(file.parent == store.folder / "blobs" for file in model.files)
            answer("ollama:tiny", kv_cache_tokens=256)

    return case


def download_records(folder):
    """Whatever a record says, nothing goes but the files that the whole one names."""
    whole = (FILES / "downloads-v1.json").read_bytes()

    def case(rng):
        shutil.rmtree(folder / "hub", ignore_errors=True)
        root = lay_out_download(folder / "hub", whole)
        ours = {root / path for path in (*json.loads(whole)["files"], RECORD, "refs/main")}
        for path in (root / "blobs/0123", root / "own.txt", folder / "hub/own.txt"):
            path.write_text("another program's")
        if rng.random() < 0.3:
            (root / RECORD).write_bytes(mutate_bytes(rng, whole, [b"../", b"/", b"*", b"."]))
        else:
            mutate_file(rng, root / RECORD)
        before = {path for path in contents(folder / "hub") if not path.is_dir()}
        with stores_in(folder):
            assert fetch("owner/tiny").is_relative_to(root)
            with suppress(SkipstoneError):
                remove([model.name for model in stored_models()])
        assert before - contents(folder / "hub").keys() <= ours

    return case
