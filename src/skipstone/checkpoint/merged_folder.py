"""Makes a model's folder of an adapter's and its base's, so that it is used like any other."""

import json
import shutil
from pathlib import Path
from typing import Any

from skipstone.checkpoint import files
from skipstone.checkpoint.derived import derive_folder
from skipstone.checkpoint.merged import KIND, MergedSource, describe_base
from skipstone.checkpoint.multimodal import is_multimodal
from skipstone.checkpoint.peft.adapter import EMBEDDING
from skipstone.checkpoint.peft.files import AdapterFiles
from skipstone.checkpoint.reader import Checkpoint
from skipstone.checkpoint.sentence.modules import module_files
from skipstone.errors import ModelError

_VERSION = 1
_TEMPLATE_KEY = "chat_template"


def merged_folder(base_folder: Path, adapter: AdapterFiles, name: str) -> Path:
    """The adapter's own tokenizer, template and generation settings come before the base's."""
    base = Checkpoint(base_folder)
    if base.tensors.quantization:
        raise ModelError(
            f"An adapter cannot be merged into {base.name}, which `skipstone quantize` has made. "
            "Use the original base, and quantize the result; or serve the adapter beside this "
            "one, with --lora-modules."
        )
    copied = _choose_files(base_folder, adapter.config.parent)

    def write(folder: Path) -> None:
        described = describe_base(base.name, base.config, base.tensors)
        source = MergedSource(folder, adapter, described, base.tensors)
        (folder / files.CONFIG).write_text(json.dumps(_config(base, source), indent=2))
        for file, original in copied.items():
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(original, folder / file)
        _keep_template(base_folder, folder)

    inputs = [*adapter, *base.tensors.files, base_folder / files.CONFIG, *copied.values()]
    return derive_folder(KIND, _VERSION, name, inputs, write, {"base": str(base_folder.resolve())})


def _choose_files(base: Path, adapter: Path) -> dict[str, Path]:
    """By their names in the new folder."""
    own = {name: adapter / name for name in files.names_in(adapter)}
    inherited = {name: base / name for name in files.names_in(base)}
    if _has_template(adapter):  # Another form of the base's might come before it.
        inherited = {name: file for name, file in inherited.items() if _TEMPLATE_KEY not in name}
    present = inherited | own
    names = (*files.tokenizer_files(present), *files.extra_files(present))
    return {name: present[name] for name in names} | {n: base / n for n in module_files(base)}


def _has_template(folder: Path) -> bool:
    in_file = any(name.startswith(f"{_TEMPLATE_KEY}.") for name in files.names_in(folder))
    return in_file or bool(_tokenizer_config(folder).get(_TEMPLATE_KEY))


def _keep_template(base: Path, folder: Path) -> None:
    """The adapter's tokenizer settings may have replaced those that held the only template."""
    if not _has_template(folder) and (template := _tokenizer_config(base).get(_TEMPLATE_KEY)):
        settings = _tokenizer_config(folder) | {_TEMPLATE_KEY: template}
        (folder / files.TOKENIZER_CONFIG).write_text(json.dumps(settings, indent=2))


def _tokenizer_config(folder: Path) -> dict[str, Any]:
    file = folder / files.TOKENIZER_CONFIG
    return files.read_json(file) if file.is_file() else {}


def _config(base: Checkpoint, source: MergedSource) -> dict[str, Any]:
    changes: dict[str, Any] = {"tie_word_embeddings": False} if source.unties_head else {}
    config = base.config | changes
    if embedding := source.adapter.replaced.get(EMBEDDING):
        changes["vocab_size"] = embedding.shape[0]
    if is_multimodal(config):
        return config | {"text_config": config["text_config"] | changes}
    return config | changes
