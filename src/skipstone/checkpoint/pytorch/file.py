"""Lists the tensors in a file from `torch.save`, without torch and without running its pickle.

Such a file is a zip archive, with a pickle that describes the tensors and an uncompressed member
for each storage. Before PyTorch 1.6 it was five pickles and then the storages. A tensor is a
strided view of a storage, which tensors may share.
"""

import math
import struct
import zipfile
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from skipstone.checkpoint.pytorch.unpickle import (
    Call,
    ForbiddenGlobalError,
    Global,
    Persistent,
    unpickle,
)
from skipstone.checkpoint.stored import DamagedFileError, StoredTensor
from skipstone.errors import ModelError

# By torch's name for a storage or a dtype: safetensors' name for it, and its size in bytes.
_TYPES = {
    "torch.BFloat16Storage": ("BF16", 2),
    "torch.BoolStorage": ("BOOL", 1),
    "torch.ByteStorage": ("U8", 1),
    "torch.CharStorage": ("I8", 1),
    "torch.DoubleStorage": ("F64", 8),
    "torch.FloatStorage": ("F32", 4),
    "torch.HalfStorage": ("F16", 2),
    "torch.IntStorage": ("I32", 4),
    "torch.LongStorage": ("I64", 8),
    "torch.ShortStorage": ("I16", 2),
    "torch.storage.UntypedStorage": ("U8", 1),
    "torch.float8_e4m3fn": ("F8_E4M3", 1),
    "torch.float8_e5m2": ("F8_E5M2", 1),
    "torch.float8_e8m0fnu": ("F8_E8M0", 1),
}
_TENSORS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_tensor_v3")
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"  # Trainers tag tensors with their own.
_ALLOWED = frozenset((*_TYPES, *_TENSORS, *_PARAMETERS, _WITH_ATTRIBUTES, "torch.Tensor"))
# Keys under which training loops save the weights, beside such things as the step.
_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model", "module")

_MAX_PICKLE_BYTES = 2**24  # A tensor takes about 200.
_MAX_AXES = 16
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_MAGIC = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # The magic, and the lengths of the name and the extras.


class _View(NamedTuple):
    storage: str
    storage_bytes: int
    dtype: str
    itemsize: int
    offset: int  # In values, as the strides are.
    shape: tuple[int, ...]
    strides: tuple[int, ...]


_Contents = tuple[dict[str, _View], dict[str, range]]  # The tensors, and each storage's bytes.


def list_tensors(file: Path) -> Iterator[tuple[str, StoredTensor]]:
    """Each is checked to lie within the file. Raises `DamagedFileError` or `OSError`."""
    with file.open("rb") as stream:
        try:
            is_zip = stream.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC
            views, storages = _read_zip(stream) if is_zip else _read_legacy(stream)
        except ForbiddenGlobalError as error:
            raise ModelError(
                f"{file} holds the Python object {error.args[0]!r:.80}, and Skipstone reads only "
                "plain tensors from a pickle. If you trust the file, load the model with "
                "transformers and call save_pretrained() to write safetensors."
            ) from error
        except (ValueError, NotImplementedError, struct.error, zipfile.BadZipFile) as error:
            raise DamagedFileError(f"{error!s:.200}") from error
    size = file.stat().st_size
    for name, (key, _, dtype, itemsize, offset, shape, strides) in views.items():
        storage = storages.get(key)
        last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        end = 0 if 0 in shape else (last + 1) * itemsize
        if storage is None or storage.stop > size or storage.start + end > storage.stop:
            raise DamagedFileError(f"the values of {name!r:.200} are not all there")
        # A buffer that `expand` made may be far larger than its storage. No weight is.
        if math.prod(shape) * itemsize <= len(storage):
            yield name, StoredTensor(file, dtype, shape, storage.start + offset * itemsize, strides)


def _read_zip(stream: BinaryIO) -> _Contents:
    members = {}
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.compress_type != zipfile.ZIP_STORED:
                raise ValueError("it is a compressed archive, which torch.save does not write")
            if not 0 <= member.header_offset < archive.start_dir:
                raise ValueError("its directory points outside it")
            stream.seek(member.header_offset)
            magic, *lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
            if magic != _ZIP_MAGIC:
                raise ValueError("its directory points at no member")
            start = stream.tell() + sum(lengths)
            # All are in one folder, which is named after the file as it was saved.
            members[member.filename.partition("/")[2]] = range(start, start + member.file_size)

    def read(name: str) -> bytes:
        start, stop = members[name].start, members[name].stop
        if stop - start > _MAX_PICKLE_BYTES:
            raise ValueError(f"its {name} is over {_MAX_PICKLE_BYTES >> 20} MiB")
        stream.seek(start)
        return stream.read(stop - start)

    if "data.pkl" not in members:
        raise ValueError("it has no data.pkl")
    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("its byte order is not little-endian")
    storages = {name.removeprefix("data/"): extent for name, extent in members.items()}
    return _views(unpickle(BytesIO(read("data.pkl")), _ALLOWED)), storages


def _read_legacy(stream: BinaryIO) -> _Contents:
    stream.seek(0)
    head = BytesIO(stream.read(_MAX_PICKLE_BYTES))
    if head.getvalue()[:1] != b"\x80" or unpickle(head, _ALLOWED) != _LEGACY_MAGIC:
        raise ValueError("it is not a file from torch.save")
    _version, _system, root, keys = (unpickle(head, _ALLOWED) for _ in range(4))
    views, storages, start = _views(root), {}, head.tell()
    sizes = {view.storage: view.storage_bytes for view in views.values()}
    if type(keys) is not list or not all(type(key) is str and key in sizes for key in keys):
        raise ValueError("it has storages that are not those of its weights")
    for key in keys:
        start += 8  # The count of its values.
        storages[key] = range(start, start := start + sizes[key])
    return views, storages


def _views(root: Any) -> dict[str, _View]:
    if type(root) is not dict:
        raise ValueError("it holds no dict of tensors")
    root = next((root[key] for key in _WRAPPER_KEYS if type(root.get(key)) is dict), root)
    return {name: _view(value) for name, value in root.items() if type(value) is Call}


def _view(tensor: Any) -> _View:
    match tensor:
        case Call(function, (data, *_)) if function in _PARAMETERS:
            tensor = data
    match tensor:
        case Call(function, (Global(inner), _, tuple(arguments), _)) if (
            function == _WITH_ATTRIBUTES
        ):
            tensor = Call(inner, arguments)
    match tensor:
        case Call(
            function,
            (
                Persistent(("storage", Global(kind), str(key), _, count, *_)),
                offset,
                tuple(shape),
                tuple(strides),
                _,
                _,
                *rest,
            ),
        ) if function in _TENSORS and len(shape) == len(strides) <= _MAX_AXES:
            # Version 3 is for types that have no storage class, and names the type itself.
            dtype = rest[0].name if rest and type(rest[0]) is Global else kind
            sizes = (count, offset, *shape, *strides)
            if {kind, dtype} <= _TYPES.keys() and all(_is_size(size) for size in sizes):
                return _View(key, count * _TYPES[kind][1], *_TYPES[dtype], offset, shape, strides)
    raise ValueError("its pickle has a malformed tensor")


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**48
