"""Opens an image file by what its first bytes say it is, and checks it without decoding a pixel.

Each format's class is called directly. `Image.open` would try all of Pillow's formats, one of which
runs Ghostscript, and would apply a limit that is a global of the user's process.
"""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO

from PIL import (
    AvifImagePlugin,
    BmpImagePlugin,
    GifImagePlugin,
    Image,
    JpegImagePlugin,
    PngImagePlugin,
    TiffImagePlugin,
    WebPImagePlugin,
)

from skipstone.images import exif
from skipstone.images.limits import (
    MAX_JPEG_PIXELS,
    MAX_PIXELS,
    ImageError,
    check_pixels,
    no_memory,
    too_many_pixels,
)

_MAX_JPEG_SCANS = 256  # Encoders write about ten, and each is a pass over the whole image.
_MAX_PNG_CHUNKS = 2**18
# Texts and the colour profile, which are not used. Pillow refuses a file in which one is large.
_PNG_METADATA = (b"tEXt", b"zTXt", b"iTXt", b"iCCP")
_END_OF_JPEG = b"\xff\xd9"
_ONE_COLOUR_SCAN = b"\xff\xda\x00\x0c\x03"  # Opens the 14-byte header of a scan of three channels.

# What people send for an image, and Pillow does not read without another package or program.
_UNREAD = {
    "a HEIC image": rb"....ftyp(hei|hev|mif1|msf1)",
    "an SVG drawing": rb"(\xef\xbb\xbf)?\s*(<\?xml.*|<!--.*|<!DOCTYPE svg.*)?<svg",
    "a PDF document": rb"%PDF",
    "a PostScript document": rb"%!PS|\xc5\xd0\xd3\xc6",
    "a JPEG XL image": rb"\xff\x0a|....JXL ",
    "a JPEG 2000 image": rb"\xff\x4f\xff\x51|....jP  ",
    "a Photoshop document": rb"8BPS",
    "a video": rb"....ftyp|\x1a\x45\xdf\xa3",
    "a web page": rb"(?i)\s*<(!doctype html|html)",
}


def open_image(data: bytes) -> tuple[Image.Image, int]:
    """The first frame, yet to be decoded, and its EXIF orientation."""
    for name, (magic, open_format) in _FORMATS.items():
        if re.match(magic, data, re.DOTALL):
            with reading(name):
                image = open_format(data)
                check_pixels(*image.size)
                return image, exif.orientation(image.info.get("exif") or b"")
    head = data[:1024]
    kind = next((name for name, magic in _UNREAD.items() if re.match(magic, head, re.DOTALL)), None)
    *names, last = _FORMATS
    what = f"{kind}, which cannot be read" if kind else "not an image" if data else "empty"
    raise ImageError(f"is {what}. Send a {', '.join(names)} or {last} file.")


@contextmanager
def reading(format_name: str | None) -> Iterator[None]:
    """Pillow's readers raise nearly any type of exception for a damaged file."""
    try:
        yield
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels("too many") from None
    except MemoryError:
        raise no_memory() from None
    except Exception as error:
        cause = ascii(str(error)[:100])[1:-1] or type(error).__name__
        raise ImageError(
            f"is a cut or damaged {format_name or 'image'} file ({cause}). Send all of it, or save "
            "it again."
        ) from None


class _Jpeg(JpegImagePlugin.JpegImageFile):
    """It reads a phone's MPO file as its first picture, which is the photo."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()  # Opening asks for it, and would warn of any damage.


def _open_jpeg(data: bytes) -> Image.Image:
    if data.count(b"\xff\xda\x00") > _MAX_JPEG_SCANS:
        raise ValueError(f"over {_MAX_JPEG_SCANS} scans")
    image = _Jpeg(file := BytesIO(data))
    if data.find(_END_OF_JPEG, file.tell()) < 0:
        raise ValueError("its end is missing")
    # With several scans, the decoder holds the whole image's coefficients at any scale.
    one_scan = (
        data.startswith(_ONE_COLOUR_SCAN, file.tell() - 14) and "progressive" not in image.info
    )
    if one_scan and MAX_PIXELS < image.width * image.height <= MAX_JPEG_PIXELS:
        image.draft(None, (image.width // 2, image.height // 2))
    return image


def _open_png(data: bytes) -> Image.Image:
    """Pillow allocates an animation's frame on opening, and finds late EXIF only by decoding."""
    at, found = 8, b""
    view, kept, kept_from = memoryview(data), [], 0
    for _ in range(_MAX_PNG_CHUNKS):
        if at + 8 > len(data):
            break
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IHDR":
            check_pixels(*struct.unpack_from(">II", data, at + 8))
        elif kind == b"eXIf":
            found = data[at + 8 : at + 8 + length]
        elif kind == b"IDAT" and at + 8 + length > len(data):
            raise ValueError("its end is missing")
        elif kind in _PNG_METADATA:
            kept.append(view[kept_from:at])
            kept_from = at + 12 + length
        elif kind == b"IEND":
            break
        at += 12 + length
    else:
        raise ValueError(f"over {_MAX_PNG_CHUNKS:,} chunks")
    if kept:
        data = b"".join([*kept, view[kept_from:]])
    image = PngImagePlugin.PngImageFile(BytesIO(data))
    image.info["exif"] = found
    return image


def _open_gif(data: bytes) -> Image.Image:
    check_pixels(*(side or 1 for side in struct.unpack_from("<HH", data, 6)))
    return GifImagePlugin.GifImageFile(BytesIO(data))


def _open_webp(data: bytes) -> Image.Image:
    """The decoder reserves two canvases as it opens."""
    kind, head = data[12:16], int.from_bytes(data[20:30], "little")
    if kind == b"VP8X":
        check_pixels((head >> 32 & 0xFFFFFF) + 1, (head >> 56) + 1)
    elif kind == b"VP8L":
        check_pixels((head >> 8 & 0x3FFF) + 1, (head >> 22 & 0x3FFF) + 1)
    else:
        check_pixels(head >> 48 & 0x3FFF or 1, head >> 64 & 0x3FFF or 1)
    return WebPImagePlugin.WebPImageFile(BytesIO(data))


def _open_tiff(data: bytes) -> Image.Image:
    """Pillow itself turns a TIFF upright, and gives the size that it will then have."""
    image = TiffImagePlugin.TiffImageFile(BytesIO(data))
    tags = image.tag_v2
    check_pixels(tags.get(TiffImagePlugin.TILEWIDTH, 1), tags.get(TiffImagePlugin.TILELENGTH, 1))
    return image


_FORMATS: dict[str, tuple[bytes, Callable[[bytes], Image.Image]]] = {
    "JPEG": (rb"\xff\xd8\xff", _open_jpeg),
    "PNG": (rb"\x89PNG", _open_png),
    "WebP": (rb"RIFF....WEBP", _open_webp),
    "GIF": (rb"GIF8[79]a", _open_gif),
    "BMP": (rb"BM", lambda data: BmpImagePlugin.BmpImageFile(BytesIO(data))),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", _open_tiff),
    "AVIF": (
        rb"....ftyp(....){0,8}avi[fs]",
        lambda data: AvifImagePlugin.AvifImageFile(BytesIO(data)),
    ),
}
