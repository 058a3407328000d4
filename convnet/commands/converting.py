"""What `convnet import` and `convnet export` share."""

from pathlib import Path

from convnet.support.errors import ConvnetError


def output_path(path: Path, suffix: str) -> Path:
    if path.suffix.lower() != suffix:
        raise ConvnetError(f"--output is '{path}'; name a file that ends in {suffix}.")
    return path.expanduser()
