REACHES: dict[str, int]

def scale(
    pixels: bytes,
    source_size: tuple[int, int],
    box: tuple[float, float, float, float],
    size: tuple[int, int],
    interpolation: str,
) -> bytes: ...
