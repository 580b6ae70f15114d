"""Where a request says that an image is, and the bytes of its file."""

import binascii
import os
import re
import stat
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard
from urllib.parse import unquote, unquote_to_bytes

from skipstone.images.limits import MAX_FILE_BYTES, ImageError, check_file_size
from skipstone.load_options import LoadOptions

if TYPE_CHECKING:
    from PIL.Image import Image

_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,30}):")
_MAX_NAME_CHARS = 8192  # Of a URL that is not `data:`, or of a path.
_MAX_ESCAPED_CHARS = 2**20  # Unescaping makes an object for each escape.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# What base64 gains on its way through a URL, or through a second encoding as JSON.
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0A": b"", b"%0D": b""}
_BACKSLASHES = {b"\\n": b"", b"\\r": b"", b"\\/": b"/"}


@dataclass(frozen=True)
class ImageSource:
    """A string may be a remote client's. Bytes, a `Path` or a Pillow image is a Python caller's."""

    value: object = field(repr=False)
    where: str  # Its place in the request, for errors.
    low: bool = False  # Whether the request asks for little detail.


def is_image_object(value: object) -> bool:
    """Whether it is an image in a form that JSON does not have."""
    return isinstance(value, bytes | bytearray | memoryview | Path) or _is_pillow_image(value)


def read_source(value: object, options: LoadOptions, deadline: float) -> "bytes | Image":
    """A download must end by the `deadline`, on the clock of `time.monotonic`."""
    if _is_pillow_image(value):
        return value
    if isinstance(value, Path):
        return read_file(value)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
    elif isinstance(value, str):
        data = _read_string(value, options, deadline)
    else:
        raise ImageError("has no image. Give it the file's base64, as in `data:image/png;base64,`.")
    check_file_size(len(data))
    return data


def _is_pillow_image(value: object) -> "TypeGuard[Image]":
    module = sys.modules.get("PIL.Image")  # If it is not imported, nobody has made one.
    return isinstance(value, getattr(module, "Image", ()))


def _read_string(text: str, options: LoadOptions, deadline: float) -> bytes:
    found = _SCHEME.match(text)
    scheme = found[1].lower() if found else ""
    if scheme == "data":
        return _read_data_url(text)
    is_path = "." in text or (text.startswith("/") and not text.startswith("/9j/"))  # A JPEG's.
    if not (scheme or (is_path and len(text) <= _MAX_NAME_CHARS)):
        return _read_base64(text)
    if len(text) > _MAX_NAME_CHARS:
        raise ImageError(f"is a URL of over {_MAX_NAME_CHARS:,} characters. Send a `data:` URL.")
    if scheme in ("http", "https"):
        from skipstone.images.download import download

        return download(text.strip(), options.allowed_media_domains or (), deadline)
    if scheme not in ("", "file"):
        raise ImageError(f"is a `{scheme}:` URL, which cannot be read. Send a `data:` URL.")
    name = text.strip()
    if scheme:
        name = unquote(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", name))
    return _read_allowed_file(name, options.allowed_local_media_path)


def _read_data_url(url: str) -> bytes:
    """Its media type is not read, as clients often give the wrong one."""
    header, comma, payload = url.partition(",")
    if not comma:
        raise ImageError("is a `data:` URL with no comma. Start it with `data:image/png;base64,`.")
    if payload.startswith("data:"):  # A client added its own prefix to a whole URL.
        header, _, payload = payload.partition(",")
    if "base64" in header.lower() or re.match(r"[\w+/-]{16}", payload, re.ASCII):
        return _read_base64(payload)
    if len(payload) > _MAX_ESCAPED_CHARS:
        raise ImageError("is a long `data:` URL that is not base64. Encode the file as base64.")
    return unquote_to_bytes(payload.encode(errors="replace"))


def _read_base64(text: str) -> bytes:
    """In either alphabet, with any line breaks, and with or without its padding."""
    check_file_size(len(text) // 2)
    data = text.encode("ascii", "replace").translate(_URL_SAFE, b" \t\r\n")
    if data.startswith(b"b'"):  # Python's bytes, formatted into a string without `decode`.
        data = data[2:].removesuffix(b"'")
    for mark, escapes in ((b"%", _ESCAPES), (b"\\", _BACKSLASHES)):
        for old, new in escapes.items() if mark in data else ():
            data = data.replace(old, new).replace(old.lower(), new)
    data = data.rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise ImageError(
            "is not valid base64, or is cut short. Encode the whole of the image's file. If it is "
            "a file's name, start it with `./`."
        ) from None


def _read_allowed_file(name: str, allowed: str | Path | None) -> bytes:
    if not allowed:
        raise ImageError(
            "names a file, and no folder is allowed for images. Send a `data:` URL, or name the "
            "folder in --allowed-local-media-path (`allowed_local_media_path`)."
        )
    folder = Path(allowed).expanduser().resolve()
    try:
        # This follows links, and does not fail where a file is missing or a link loops.
        inside = Path(os.path.realpath(folder / name)).relative_to(folder)
    except ValueError:
        raise ImageError(
            "names a file outside the folder of --allowed-local-media-path "
            "(`allowed_local_media_path`). Move it there, or send a `data:` URL."
        ) from None
    return read_file(inside, folder)


def read_file(path: Path, folder: Path | None = None) -> bytes:
    """Below a `folder` no link is followed, as one may have been made since the path's check."""
    if "\0" in str(path):
        raise ImageError("names a file whose path has a NUL character. Check the path.")
    with ExitStack() as stack:

        def opened(name: str | Path, parent: int | None) -> int:
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            flags = os.O_RDONLY | os.O_NONBLOCK | (0 if parent is None else os.O_NOFOLLOW)
            stack.callback(os.close, descriptor := os.open(name, flags, dir_fd=parent))
            return descriptor

        try:
            # Unlike `Path`'s, this leaves a name such as "~scan.png" as it is.
            descriptor = opened(folder or os.path.expanduser(path), None)  # noqa: PTH111
            for name in path.parts if folder else ():
                descriptor = opened(name, descriptor)
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise ImageError("names something that is not a file. Name an image's file.")
            check_file_size(status.st_size)
            with os.fdopen(descriptor, "rb", closefd=False) as file:
                return file.read(min(status.st_size, MAX_FILE_BYTES))
        except OSError as error:
            raise ImageError(
                f"names a file that cannot be read ({error.strerror}). Check the path."
            ) from None
