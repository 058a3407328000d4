"""The reasons for which an image is not read. Each continues the words "cannot read FILE: "."""

MAX_PIXELS = 160_000_000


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
