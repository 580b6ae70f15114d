"""Which of the GGUF files in a repository or a folder a label such as Q4_K_M stands for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from skipstone.checkpoint.gguf.shards import shard_names
from skipstone.errors import ModelError

DEFAULT_LABEL = "Q4_K_M"

_SUFFIX = re.compile(r"(?:-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_LABEL = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|(?:MX|NV)FP4(?:_MOE)?|(?:BF|FP?)(?:16|32))"
    r"(?![A-Z0-9])"
)
# A vision encoder, a prediction head that is stored apart, and the file that macOS puts beside
# another on a foreign disk.
_NOT_A_MODEL = re.compile(r"mmproj|^mtp-|^\._", re.IGNORECASE)
_LISTED_LABELS = 40


class GgufModel(NamedTuple):
    label: str  # Its quantization; or its file's name, if that does not tell it from the others.
    files: tuple[str, ...]  # Every shard, in order, whether or not it is there.


def quantization_label(path: str) -> str | None:
    """As a file's name gives it, or else the name of its folder."""
    *folders, name = _SUFFIX.sub("", path).upper().split("/")
    found = (_LABEL.findall(part) for part in (name, *reversed(folders)))
    return next((labels[-1] for labels in found if labels), None)


def gguf_models(paths: Iterable[str]) -> list[GgufModel]:
    """The language models among these relative paths, in the order of their names."""
    present = {path for path in paths if _is_model(path)}
    # Some repositories hold a model both whole and split. The whole file sorts last, and is kept.
    by_stem = {_SUFFIX.sub("", path): path for path in sorted(present)}
    labels = {_shards(path): quantization_label(path) for path in by_stem.values()}
    counts = Counter(labels.values())
    return [
        GgufModel(label if label and counts[label] == 1 else shards[0], shards)
        for shards, label in labels.items()
    ]


def gguf_paths_in(folder: Path, depth: int = 3) -> list[str]:
    """The GGUF files of a folder and its subfolders, named as the Hub would list them."""
    found = (p for level in range(depth) for p in folder.glob("*/" * level + "*.[gG][gG][uU][fF]"))
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]


def with_label(paths: Sequence[str], label: str) -> list[GgufModel]:
    """The models that a file's name or a quantization's stands for, in any case."""
    wanted = label.upper()
    for path in sorted(paths, key=lambda path: path != label):
        if f"/{path.upper()}".endswith((f"/{wanted}", f"/{wanted}.GGUF")) and _is_model(path):
            named = gguf_models([path])[0]
            return [next((m for m in gguf_models(paths) if m.files == named.files), named)]
    return [model for model in gguf_models(paths) if quantization_label(model.files[0]) == wanted]


def choose_gguf(paths: Sequence[str], label: str | None, owner: str) -> GgufModel:
    """With no label, the default quantization or else the first. `owner` is for messages."""
    models = gguf_models(paths)
    if not models:
        raise ModelError(
            f"{owner} has no GGUF model, so the label {label!r} picks nothing. Leave it out, or "
            "name a repository of GGUF files; their names often end in -GGUF."
        )
    if label is None:
        return (with_label(paths, DEFAULT_LABEL) or models)[0]
    # Unsloth's mixes, such as UD-Q4_K_XL, are often named without their prefix.
    found = with_label(paths, label) or with_label(paths, f"UD-{label}")
    if len(found) == 1:
        return found[0]
    problem = f"has {len(found)} models labelled" if found else "has no GGUF model labelled"
    raise ModelError(f"{owner} {problem} {label!r}. {offer_labels(found or models, owner)}")


def offer_labels(models: Sequence[GgufModel], owner: str) -> str:
    labels = [model.label for model in models]
    more = f" and {len(labels) - _LISTED_LABELS} more" if len(labels) > _LISTED_LABELS else ""
    example = DEFAULT_LABEL if DEFAULT_LABEL in labels else labels[0]
    return f"Choose one of {', '.join(labels[:_LISTED_LABELS])}{more}, as in {owner}:{example}."


def _shards(path: str) -> tuple[str, ...]:
    folder, slash, name = path.rpartition("/")
    return tuple(folder + slash + shard for shard in shard_names(name))


def _is_model(path: str) -> bool:
    name = path.rpartition("/")[2]
    if not _SUFFIX.search(name) or _NOT_A_MODEL.search(name) or not path.isprintable():
        return False
    # A model that was made with an importance matrix may say so, but it names its quantization too.
    return "imatrix" not in name.lower() or quantization_label(name) is not None
