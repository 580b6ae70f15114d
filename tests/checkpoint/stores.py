"""Tiny GGUF models, on the mock Hub and in a store laid out as Ollama's."""

import hashlib
import json
from pathlib import Path

import gguf
import numpy as np
import pytest

from skipstone import LLM
from tests.checkpoint.gguf import writer
from tests.checkpoint.gguf.writer import LLAMA, llama_tensors, model_metadata
from tests.tiny import CHAT_TEMPLATE

LAYER = "application/vnd.ollama.image."


def write_gguf(path, kind="Q8_0", *, shards=1, template=CHAT_TEMPLATE, architecture="llama"):
    """A Llama of one layer, whose answers differ for each `kind`. Gives its files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    config, quantization = LLAMA | {"num_hidden_layers": 1}, gguf.GGMLQuantizationType[kind]
    metadata = model_metadata(architecture, config) | {
        "general.file_type": int(gguf.LlamaFileType[f"MOSTLY_{kind}"]),
        "tokenizer.chat_template": template,
    }
    gains = np.random.default_rng(quantization).normal(size=config["hidden_size"]).astype("f4")
    tensors = llama_tensors(config, quantization) | {"output_norm.weight": gains}
    writer.write_gguf(path, metadata, tensors, split_max_tensors=shards > 1 and 12 // shards)
    return sorted(path.parent.glob(f"{path.stem}*.gguf"))


def answer(model, **options):
    """The tokens that a model's weights give, which tell one file from another."""
    with LLM(model, threads=1, progress=False, kv_cache_tokens=256, **options) as llm:
        return llm.generate("Hello", max_tokens=8, temperature=0).choices[0].token_ids


@pytest.fixture(scope="session")
def gguf_files(tmp_path_factory):
    """A folder as a publisher lays it out. Tests share it, so copy it before changing it."""
    folder = tmp_path_factory.mktemp("gguf")
    write_gguf(folder / "tiny-Q4_0.gguf", "Q4_0")
    write_gguf(folder / "tiny-Q4_K_M.gguf", "Q5_0")
    write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", shards=2)
    for name in ("mmproj-F16.gguf", "imatrix.gguf", "README.md"):
        (folder / name).write_text(name)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


class OllamaStore:
    def __init__(self, folder):
        self.folder = folder

    def add(self, path="registry.ollama.ai/library/tiny/latest", **layers):
        """Each layer is a file, text or a JSON value. Gives the manifest's file."""
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": self._blob("application/vnd.docker.container.image.v1+json", {}),
            "layers": [self._blob(LAYER + kind, value) for kind, value in layers.items()],
        }
        file = self.folder / "manifests" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(manifest))
        return file

    def _blob(self, media_type, value):
        text = value if isinstance(value, str | Path) else json.dumps(value)
        data = text.read_bytes() if isinstance(text, Path) else text.encode()
        digest = hashlib.sha256(data).hexdigest()
        (self.folder / "blobs").mkdir(parents=True, exist_ok=True)
        (self.folder / f"blobs/sha256-{digest}").write_bytes(data)
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}


@pytest.fixture
def ollama_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return OllamaStore(tmp_path / "ollama")


def contents(folder):
    """Every file and folder, to show that nothing in a folder has changed."""
    return {p: (p.lstat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}
