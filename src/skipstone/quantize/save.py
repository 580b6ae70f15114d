"""Writes a quantized model's folder, which `checkpoint/quantized.py` reads."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from skipstone import __version__
from skipstone.checkpoint import files
from skipstone.checkpoint.quantized import (
    MANIFEST,
    QUANTIZED_WEIGHTS,
    VERSION,
    VERSION_KEY,
    stored_tensors,
)
from skipstone.errors import ConfigError
from skipstone.graph.values import Tensor
from skipstone.models.drafter import plan_drafter, ships_drafter
from skipstone.quantize.layout import Layout
from skipstone.quantize.pack import Rounding
from skipstone.storage.safetensors import TensorSpec, encode_header
from skipstone.types import Progress

_OTHER_FILES = ("additional_chat_templates/*.jinja", "LICENSE*", "NOTICE*")


@contextmanager
def new_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes `output` once it is whole and on disk, or is removed."""
    _require_absent(output)
    partial = output.with_name(f".skipstone-{secrets.token_hex(4)}.partial")
    try:
        with _writing(output):
            partial.mkdir(parents=True)
        yield partial
        with _writing(output):
            for path in (*partial.rglob("*"), partial):
                _sync(path)
            _require_absent(output)
            partial.rename(output)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def write_model(folder: Path, layout: Layout, rounding: Rounding, progress: Progress) -> None:
    """Everything that loading needs."""
    source = layout.checkpoint.folder
    names = (files.CONFIG, *files.tokenizer_names(layout.checkpoint.config), *files.EXTRAS)
    digest = hashlib.sha256()
    with _writing(folder):
        for file in (found for name in (*names, *_OTHER_FILES) for found in source.glob(name)):
            if file.is_file():
                copy = folder / file.relative_to(source)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
        with (folder / QUANTIZED_WEIGHTS).open("wb") as stream:
            for data in _weights(layout, rounding, progress):
                digest.update(data)
                stream.write(data)
    fields = {VERSION_KEY: VERSION, "skipstone_version": __version__}
    annotate(folder, fields | {"quantization": layout.quantization, "sha256": digest.hexdigest()})


def annotate(folder: Path, fields: Mapping[str, object]) -> None:
    """Add to the manifest."""
    file = folder / MANIFEST
    manifest = files.read_json(file) if file.exists() else {}
    with _writing(folder):
        file.write_text(json.dumps({**manifest, **fields}, indent=2) + "\n")


def _weights(
    layout: Layout, rounding: Rounding, progress: Progress
) -> Iterator[bytes | memoryview]:
    """A safetensors file, in pieces. Its library would want every tensor in memory at once."""
    checkpoint = layout.checkpoint
    products = [product for product in layout.products if product.name in layout.codes]
    held: dict[str, TensorSpec] = {}
    for product in products:
        for weight in (projection.weight for projection in product.projections):
            held |= stored_tensors(weight, layout.codes[product.name])
    rounded = {projection.weight for product in products for projection in product.projections}
    tensors = [tensor for tensor in layout.plan.tensors() if tensor not in rounded]
    if ships_drafter(checkpoint):
        tensors += plan_drafter(checkpoint, checkpoint, layout.plan).plan.tensors()
    kept = {tensor.source.name: tensor.source.shape for tensor in tensors}
    held |= {
        name: TensorSpec(checkpoint.tensors.dtype(Tensor(name, shape)).upper(), shape)
        for name, shape in kept.items()
    }

    yield encode_header(held, compact=True)
    for done, product in enumerate(products):
        progress("Rounding", done, len(products))
        for matrix in rounding(product):
            yield from map(_bytes, (matrix.codes, matrix.scales, matrix.gain))
    yield from (_bytes(checkpoint.tensor(name)) for name in kept)
    progress("Rounding", len(products), len(products))


def _bytes(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view("u1").data


def _require_absent(output: Path) -> None:
    if os.path.lexists(output) or output.name in ("", ".."):
        raise ConfigError(f"{output} already exists. Name a new folder, or remove that one first.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot write the quantized model in {folder.absolute().parent}: "
            f"{error.strerror or error}. Make room there, or name another folder."
        ) from error
