"""From an opened image to the upright RGB picture that a viewer would show on a white page."""

import numpy as np
from PIL import Image

from skipstone.images import exif
from skipstone.images.formats import open_image, reading
from skipstone.images.limits import ImageError, check_pixels

# By EXIF orientation. Those from 5 on swap the width and the height.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright_size(file: bytes | Image.Image) -> tuple[int, int]:
    """The size that `decode` will give, within the limits. It reads only headers."""
    return _turned(*_open(file))


def decode(file: bytes | Image.Image) -> Image.Image:
    """A caller's own image is not changed, and may be what is returned."""
    image, orientation = _open(file)
    size = _turned(image, orientation)
    with reading(image.format):
        _load(image)
        image = _as_rgb(image)
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
        if image.size != size:
            raise ValueError("its header gives another size")
    return image


def _open(file: bytes | Image.Image) -> tuple[Image.Image, int]:
    if isinstance(file, bytes):
        return open_image(file)
    check_pixels(*file.size)
    return file, exif.orientation(file.info.get("exif") or b"")


def _load(image: Image.Image) -> None:
    closed = getattr(image, "fp", True) is None  # Which does not matter once it is loaded.
    try:
        image.load()
    except Exception:
        if not closed:
            raise
        raise ImageError(
            "is a Pillow image whose file has been closed. Call its `load()` first, or give the "
            "file's `Path`."
        ) from None


def _turned(image: Image.Image, orientation: int) -> tuple[int, int]:
    return (image.height, image.width) if orientation >= 5 else image.size


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") or image.mode.startswith("I;"):
        image = _as_8_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    if image.mode != "RGBA":
        image = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which makes nearly all of a 16-bit image white."""
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = (values >> 8).astype(np.uint8)
    else:  # 32 bits have no usual range, so take the first of these that holds the values.
        floats = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        low, high = min(0.0, float(floats.min())), float(floats.max())
        high = next((top for top in (1, 255, 65_535) if high <= top), high)
        floats *= 255 / (high - low)
        floats += 0.5 - 255 * low / (high - low)
        grey = floats.astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
