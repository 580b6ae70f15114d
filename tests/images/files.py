"""Image files as cameras, editors and clients write them."""

import base64
import struct
import zlib
from io import BytesIO

from PIL import Image

from tests.tiny_vision import picture


def saved(image, form="PNG", **options):
    image.save(file := BytesIO(), form, **options)
    return file.getvalue()


def png(seed=0, size=(40, 24)):
    return saved(picture(*size, seed))


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{in_base64(data)}"


def part(data, **fields):
    """OpenAI's part for a file, or for a URL."""
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def text(words):
    return {"type": "text", "text": words}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112], tags[0x010F] = orientation, "A maker of phones"
    return tags.tobytes()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def blank_png(width, height, before=b""):
    """A black 1-bit image. However large, it is a small file, and takes no memory to make."""
    packer, row = zlib.compressobj(1), bytes(1 + -(-width // 8))
    rows = b"".join(packer.compress(row) for _ in range(height)) + packer.flush()
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 1, 0, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + before + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def claiming(form, width, height, **options):
    """A small file whose header says that it has that size."""
    data = bytearray(saved(picture(16, 16), form, **options))
    if form == "JPEG":
        at = data.index(b"\xff\xc2" if options.get("progressive") else b"\xff\xc0")
        struct.pack_into(">HH", data, at + 5, height, width)
    elif form == "PNG":
        data[8:33] = chunk(b"IHDR", struct.pack(">II", width, height) + data[24:29])
    elif form == "GIF":
        struct.pack_into("<HH", data, 6, width, height)
    elif form == "BMP":
        struct.pack_into("<ii", data, 18, width, height)
    elif form == "TIFF":
        struct.pack_into("<I", data, 18, width)
        struct.pack_into("<I", data, 30, height)
    elif form == "AVIF":
        struct.pack_into(">II", data, data.index(b"ispe") + 8, width, height)
    elif data[12:16] == b"VP8X":
        data[24:30] = (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    elif data[12:16] == b"VP8L":
        struct.pack_into("<I", data, 21, width - 1 | height - 1 << 14)
    else:
        struct.pack_into("<HH", data, 26, width, height)
    return bytes(data)
