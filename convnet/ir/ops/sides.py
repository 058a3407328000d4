"""Reads the attributes that have a number for the height and one for the width."""

from collections.abc import Sequence
from typing import TypeVar

from convnet.support.errors import ConvnetError

Number = TypeVar("Number", int, float)


def per_side(name: str, values: Sequence[Number], default: tuple[Number, Number]) -> tuple[Number, Number]:
    """Returns an attribute's two numbers. One number stands for both, and none for `default`."""
    if len(values) > 2:
        raise ConvnetError(f"{name} is {list(values)}; give one number, or two for the height and the width.")
    return (values[0], values[-1]) if values else default
