"""modules.json, the list of a model's stages, and the files that each stage has."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from skipstone.checkpoint.files import CONFIG, read_json
from skipstone.checkpoint.pytorch.source import PickleSource
from skipstone.checkpoint.safetensors import WEIGHTS, stays_inside
from skipstone.errors import ModelError
from skipstone.load_options import Task

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# The Transformer module's own. The first versions named the file after the architecture.
TRANSFORMER_SETTINGS = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta", "camembert")
)
MODULE_WEIGHTS = (WEIGHTS, PickleSource.MARKERS[0])
MAX_MODULES = 64
REMEDY = "Repair the file, or download the model again."

_PACKAGE = "sentence_transformers."
_OLD_TRANSFORMERS = ("BERT", "RoBERTa", "XLMRoBERTa", "CamemBERT")


class Module(NamedTuple):
    type: str  # A Python class, with its package.
    path: str  # Its folder within the model's, which is empty for the model's own.

    @property
    def kind(self) -> str:
        """The library's class alone, since its place in the package depends on the version."""
        name = self.type.rpartition(".")[2] if self.type.startswith(_PACKAGE) else ""
        return "Transformer" if name in _OLD_TRANSFORMERS else name

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


def read_modules(folder: Path) -> list[Module]:
    """Empty for a model that has no modules.json."""
    file = folder / MODULES
    try:
        listed = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error.strerror}. {REMEDY}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not valid JSON ({error}). {REMEDY}") from error
    if not isinstance(listed, list) or not 0 < len(listed) <= MAX_MODULES:
        raise ModelError(f"{file} must list from 1 to {MAX_MODULES} modules. {REMEDY}")
    return [_module(file, entry) for entry in listed]


def modules_task(listed: Sequence[Module], folder: Path) -> Task:
    file = folder / MODEL_SETTINGS
    stated = read_json(file, REMEDY).get("model_type") if file.exists() else None
    scores = stated == "CrossEncoder" or any(module.kind == "LogitScore" for module in listed)
    return "score" if scores else "embed"


def transformer_folder(folder: Path) -> Path:
    """Where the config, weights and tokenizer are: early versions saved them in a subfolder."""
    with suppress(ModelError):  # A model that generates text does not depend on this file.
        for module in read_modules(folder)[:1]:
            if module.kind == "Transformer" and (folder / module.file(CONFIG)).is_file():
                return folder / module.path
    return folder


def settings_files(modules: Sequence[Module], present: Collection[str]) -> list[str]:
    """The JSON files among `present` that describe the modules."""
    if not modules:
        return []
    first, *others = modules
    names = [MODULES, MODEL_SETTINGS, *map(first.file, TRANSFORMER_SETTINGS)]
    names += (module.file(CONFIG) for module in others if module.path != first.path)
    return [name for name in dict.fromkeys(names) if name in present]


def weight_files(modules: Sequence[Module], present: Collection[str]) -> list[str]:
    """One form of the weights of each module that comes after the Transformer."""
    later = (module for module in modules[1:] if module.path != modules[0].path)
    forms = ([n for n in map(module.file, MODULE_WEIGHTS) if n in present] for module in later)
    return list(dict.fromkeys(names[0] for names in forms if names))


def module_files(folder: Path) -> list[str]:
    """What a copy of a decoder needs to remain an embedder or a reranker."""
    if transformer_folder(folder) == folder:
        with suppress(ModelError):
            if listed := read_modules(folder):
                paths = (*folder.glob("*"), *folder.glob("*/*"))
                present = [path.relative_to(folder).as_posix() for path in paths]
                return [*settings_files(listed, present), *weight_files(listed, present)]
    return []


def _module(file: Path, entry: object) -> Module:
    match entry:
        case {"type": str(kind), "path": str(path)}:
            if path and not (path.isprintable() and stays_inside(path)):
                raise ModelError(
                    f"{file} gives a module the path {path!a:.80}, which is not a folder inside "
                    f"the model's own. {REMEDY}"
                )
            return Module(kind, "/".join(PurePosixPath(path).parts))
    raise ModelError(f"Each module in {file} must have a `type` and a `path`. {REMEDY}")
