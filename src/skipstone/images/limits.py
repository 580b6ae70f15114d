"""How much a request's images may hold, and the error for one that cannot be used."""

from skipstone.errors import OutOfMemoryError, RequestError

MAX_FILE_BYTES = 64 * 2**20
MAX_REQUEST_BYTES = 128 * 2**20  # Of all its files, which are in memory until the last is checked.
MAX_PIXELS = 2**26  # Enough for a 64-megapixel photo. Pillow takes up to four bytes for each.
MAX_JPEG_PIXELS = 2**28  # Enough for a 200-megapixel one, which is decoded at half its size.
MAX_SIDE = 65_535
DEFAULT_MAX_IMAGES = 100


class ImageError(RequestError):
    """The message goes on from the name of the image's part, which `named` puts before it."""

    def named(self, where: str) -> RequestError:
        return RequestError(f"`{where}` {self}", where)


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise ImageError(
            f"is a file of over {MAX_FILE_BYTES >> 20} MiB. Scale it down, or save it as a JPEG."
        )


def check_pixels(width: int, height: int) -> None:
    if width < 1 or height < 1:
        raise ImageError("has no pixels. Send another image.")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise too_many_pixels(f"{width:,} by {height:,}")


def no_memory() -> OutOfMemoryError:
    return OutOfMemoryError("There is no memory to decode an image. Scale it down, or try again.")


def too_many_pixels(size: str) -> ImageError:
    return ImageError(
        f"has {size} pixels. An image may have {MAX_PIXELS:,}, or {MAX_JPEG_PIXELS:,} as a "
        f"baseline colour JPEG, and {MAX_SIDE:,} on a side. Scale it down."
    )
