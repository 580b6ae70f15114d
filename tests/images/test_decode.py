"""Files of every format and mode, against Pillow's own reading and the pixels that went in."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from skipstone.images import formats, limits
from skipstone.images.decode import decode, upright_size
from skipstone.images.limits import ImageError
from tests.images.files import chunk, claiming, exif, png, saved
from tests.tiny_vision import picture

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
PICTURE = picture(40, 24)


def pixels(file):
    image = decode(file)
    assert (image.mode, image.size) == ("RGB", upright_size(file))
    return np.asarray(image)


def as_pillow_reads(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("size", [(40, 24), (1, 1)])
def test_each_format_is_read(form, size):
    data = saved(picture(*size), form)
    assert np.array_equal(pixels(data), as_pillow_reads(data))


@pytest.mark.parametrize("form", ["JPEG", "MPO", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_rotated_photo_is_upright(form):
    more = {"save_all": True, "append_images": [picture(8, 8, 1)]} if form == "MPO" else {}
    for orientation in range(1, 9):
        data = saved(PICTURE, form, exif=exif(orientation), **more)
        found = pixels(data)
        assert found.shape[:2] == ((40, 24) if orientation > 4 else (24, 40))
        assert np.array_equal(found, as_pillow_reads(data))


def test_a_png_may_have_its_exif_after_its_pixels():
    data = png()
    data = data[:-12] + chunk(b"eXIf", exif(6)[6:]) + data[-12:]
    assert np.array_equal(pixels(data), np.rot90(np.asarray(PICTURE), -1))


@pytest.mark.filterwarnings("error")
def test_damaged_exif_still_turns_a_photo_if_that_entry_is_whole():
    def turned(*entries, count=None):
        head = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", count or len(entries))
        body = b"".join(struct.pack("<HHII", *entry) for entry in entries)
        return pixels(saved(PICTURE, "JPEG", exif=head + body)).shape[0] == 40

    lost, six = (0x010F, 2, 100, 60_000), (0x0112, 3, 1, 6)
    assert turned(lost, six)
    assert turned(six, count=500)
    assert turned((0x0112, 4, 1, 8))
    assert not turned(lost, count=500)
    assert not turned((0x0112, 3, 1, 0))
    assert not turned((0x0112, 3, 1, 77))
    assert pixels(saved(PICTURE, "JPEG", exif=b"Exif\0\0nonsense")).shape[0] == 24


def palette_image():
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8)).convert("P")
    image.putpalette([0, 0, 0, 0, 0, 0, 200, 0, 0])
    return image


def row(values, dtype=np.uint8):
    return Image.fromarray(np.array([values], dtype))


WHITE, BLACK, HALF, RED = [255] * 3, [0] * 3, [127] * 3, [200, 0, 0]
RGBA = row([[9, 9, 9, 0], [0, 0, 0, 128], [*RED, 255]])
GREYS = [BLACK, [128] * 3, WHITE]
MODES = {
    "RGBA": (saved(RGBA), [WHITE, HALF, RED]),
    "RGBA WebP": (saved(RGBA, "WEBP", lossless=True), [WHITE, HALF, RED]),
    "RGBA TIFF": (saved(RGBA, "TIFF"), [WHITE, HALF, RED]),
    "LA": (saved(row([[9, 0], [0, 128], [0, 255]])), [WHITE, HALF, BLACK]),
    "palette": (saved(palette_image(), transparency=b"\0\x80\xff"), [WHITE, HALF, RED]),
    "GIF": (saved(palette_image(), "GIF", transparency=0, optimize=False), [WHITE, BLACK, RED]),
    "tRNS": (saved(row([[1, 2, 3], RED]), transparency=(1, 2, 3)), [WHITE, RED]),
    "grey tRNS": (saved(row([7, 0]), transparency=7), [WHITE, BLACK]),
    "16-bit tRNS": (saved(row([7, 8], np.uint16), transparency=7), [WHITE, BLACK]),
    "grey": (saved(row([0, 128, 255])), GREYS),
    "16-bit": (saved(row([0, 32896, 65535], np.uint16)), GREYS),
    "16-bit big-endian": (saved(row([0, 32896, 65535], ">u2"), "TIFF"), GREYS),
    "32-bit": (saved(row([0, 32896, 65535], np.int32), "TIFF"), GREYS),
    "floats": (saved(row([np.nan, 0.502, 1], np.float32), "TIFF"), GREYS),
    "1-bit": (saved(row([False, True], bool)), [BLACK, WHITE]),
    "CMYK": (saved(row([RED, WHITE]).convert("CMYK"), "TIFF"), [RED, WHITE]),
    "CMYK JPEG": (saved(row([RED]).convert("CMYK"), "JPEG", quality=100), [RED]),
    "Pillow's own": (RGBA, [WHITE, HALF, RED]),
}


@pytest.mark.parametrize("name", MODES)
def test_each_mode_looks_as_it_does_on_a_white_page(name):
    file, expected = MODES[name]
    assert pixels(file).tolist() == [expected]


@pytest.mark.parametrize("form", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(form):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = saved(first, form, save_all=True, append_images=[second], lossless=True)
    assert (pixels(data) == (255, 0, 0)).all()


def test_a_callers_image_is_turned_and_left_as_it_was():
    image = Image.open(BytesIO(data := saved(PICTURE, "JPEG", exif=exif(6))))
    assert np.array_equal(pixels(image), as_pillow_reads(data))
    assert (image.size, image.getexif()[0x0112]) == ((40, 24), 6)
    upright = ImageOps.exif_transpose(image)
    assert np.array_equal(pixels(upright), np.asarray(upright))


@pytest.mark.parametrize("form", FORMATS)
def test_a_cut_file_is_refused(form):
    data = saved(picture(96, 96), form)
    for length in (14, len(data) // 3, len(data) * 9 // 10):
        with pytest.raises(ImageError, match=r"(?i)is a cut or damaged " + form):
            decode(data[:length])


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "a HEIC image"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "a HEIC image"),
        (b'<?xml version="1.0"?>\n<svg xmlns="">', "an SVG drawing"),
        (b"<svg/>", "an SVG drawing"),
        (b"%PDF-1.7", "a PDF document"),
        (saved(PICTURE, "EPS"), "a PostScript document"),
        (b"\0\0\0\x18ftypmp42", "a video"),
        (b"<!DOCTYPE html>", "a web page"),
        (saved(PICTURE, "PPM"), "not an image"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_is_named(data, says):
    with pytest.raises(ImageError, match=f"is {says}.*Send a JPEG, PNG"):
        upright_size(data)


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {}) for form in FORMATS[1:]),
        ("JPEG", {"progressive": True}),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"exif": exif(1)}),
    ],
)
def test_too_many_pixels_are_refused_from_the_header(form, options, monkeypatch):
    data = claiming(form, 9000, 8000, **options)
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ImageError, match="has 9,000 by 8,000 pixels"):
        upright_size(data)


@pytest.mark.filterwarnings("error")
def test_the_largest_phone_photos_are_within_the_limits_whatever_pillows_own(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert upright_size(claiming("JPEG", 9248, 6936)) == (9248, 6936)
    assert upright_size(claiming("JPEG", 12000, 9000, exif=exif(6))) == (4500, 6000)
    assert upright_size(claiming("JPEG", 16320, 12240)) == (8160, 6120)
    for file in (claiming("JPEG", 20000, 14000), claiming("PNG", 1, 70_000)):
        with pytest.raises(ImageError, match="Scale it down"):
            upright_size(file)
    assert Image.MAX_IMAGE_PIXELS == 1000


def test_a_jpeg_over_the_limit_is_decoded_at_half_its_size(monkeypatch):
    for module in (formats, limits):
        monkeypatch.setattr(module, "MAX_PIXELS", 4000)
    whole = picture(101, 80)
    found = pixels(saved(whole, "JPEG", quality=95, subsampling=0))
    assert np.abs(found - np.asarray(whole.reduce(2), float)).mean() < 5


def test_a_jpeg_of_endless_scans_is_refused():
    data = saved(PICTURE, "JPEG", progressive=True)
    with pytest.raises(ImageError, match="256 scans"):
        upright_size(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 300 + data[-2:])


@pytest.mark.parametrize("kind", [b"iCCP", b"zTXt", b"iTXt"])
def test_a_png_is_read_however_much_metadata_it_has(kind):
    """Some editors leave megabytes of their history in a file."""
    header = b"XML\0\1\0\0\0" if kind == b"iTXt" else b"XML\0\0"
    metadata, plain = chunk(kind, header + zlib.compress(b"a" * 3_000_000)), png()
    data = plain[:33] + metadata + plain[33:-12] + metadata + plain[-12:]
    assert decode(data).tobytes() == decode(plain).tobytes()


def test_a_pillow_image_that_was_closed_unread_is_not_called_damaged(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    with Image.open(path) as unread, Image.open(path) as read:
        read.load()
    assert decode(read).tobytes() == PICTURE.tobytes()
    with pytest.raises(ImageError, match="has been closed"):
        decode(unread)
