"""Defines the reasons for which an image is not read. Each message follows the words `cannot read FILE:`."""

MAX_PIXELS = 160_000_000
LARGE_PIXELS, MAX_PIXELS_PER_BYTE = 40_000_000, 1000


class Refused(Exception):
    """Says why an image is not read."""


def unsupported(what: str, remedy: str = "convert it to PNG or JPEG") -> Refused:
    return Refused(f"it is {what}, which is not supported; {remedy}")


def camera_raw() -> Refused:
    return unsupported("a camera RAW file", "export it as JPEG or TIFF")


def incomplete() -> Refused:
    return Refused("it is damaged (it is cut short, or part of its data is missing)")


def unknown_range(samples: str) -> Refused:
    return Refused(f"its pixels are {samples}, whose range is unknown; save it with integers of 8 or 16 bits")


def too_large() -> Refused:
    return Refused(f"it has more pixels than the limit of {MAX_PIXELS:,}")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise too_large()


def check_density(width: int, height: int, file_bytes: int) -> None:
    """Refuses a tiny file that claims a large image. It is for codecs whose missing data shows late, or never."""
    check_size(width, height)
    if width * height > max(LARGE_PIXELS, MAX_PIXELS_PER_BYTE * file_bytes):
        raise Refused(
            f"it claims {width:,} by {height:,} pixels in {file_bytes:,} bytes, over the limit of "
            f"{MAX_PIXELS_PER_BYTE:,} pixels a byte; if it is not damaged, convert it to PNG"
        )
