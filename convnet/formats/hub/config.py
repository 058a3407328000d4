"""Reads a model's JSON files, and checks the type and the range of each value that is used."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from convnet.support.errors import ConvnetError
from convnet.support.text import decode, read_bytes

MAX_COUNT = 1_000_000
MAX_SHOWN = 80  # So many characters of a wrong value are shown.
# These are the names in both timm and transformers.
ACTIVATIONS = {
    "relu": "RELU",
    "relu6": "RELU6",
    "gelu": "GELU",
    "quick_gelu": "QUICK_GELU",
    "tanh": "TANH",
    "mish": "MISH",
    **dict.fromkeys(("gelu_tanh", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "GELU_TANH"),
    **dict.fromkeys(("silu", "swish"), "SILU"),
    **dict.fromkeys(("hard_swish", "hardswish"), "HARD_SWISH"),
}
T = TypeVar("T")


class Config:
    """Holds the `values` of a JSON object in the file `file`. A value of null counts as missing."""

    def __init__(self, file: str, values: Mapping[str, Any]) -> None:
        self.file, self.values = file, values

    @classmethod
    def read(cls, path: Path) -> "Config":
        try:
            values = json.loads(decode(read_bytes(path), path))
        except (ValueError, RecursionError) as error:
            raise ConvnetError(f"{path} is not JSON ({error}); get it again.") from None
        if not isinstance(values, dict):
            raise ConvnetError(f"{path} is not a model's config, because it holds no JSON object.")
        return cls(path.name, values)

    def get(self, key: str) -> Any:
        return self.values.get(key)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        given = {key: value for key, value in self.values.items() if value is not None}
        return Config(self.file, {**defaults, **given})

    def part(self, key: str) -> "Config":
        """Returns a nested object, which is empty if it is missing."""
        if not isinstance(values := self.get(key) or {}, dict):
            raise ConvnetError(f"{self.file} is not a model's config, because its {key} is not a JSON object.")
        return Config(self.file, values)

    def count(self, key: str, minimum: int = 1) -> int:
        if not _is_count(value := self.get(key), minimum):
            raise self.refuse(key, f"it must be a whole number from {minimum} to {MAX_COUNT:,}")
        return value

    def counts(self, key: str, length: int | None = None) -> tuple[int, ...]:
        values = self.get(key)
        if not (isinstance(values, list) and values and all(map(_is_count, values)) and length in (None, len(values))):
            raise self.refuse(key, f"it must list {length or 'one or more'} whole numbers from 1 to {MAX_COUNT:,}")
        return tuple(values)

    def sides(self, key: str) -> tuple[int, int]:
        """Returns a height and a width, given as one number, as a list, or as an object with those two keys."""
        if isinstance(value := self.get(key), dict):
            value = [value.get("height"), value.get("width")]
        match value if isinstance(value, list) else [value, value]:
            case [height, width] if _is_count(height) and _is_count(width):
                return height, width
        raise self.refuse(key, f"it must be a side, or a height and a width, from 1 to {MAX_COUNT:,}")

    def square(self, key: str) -> int:
        """Returns the side of a square, which is given in any of the forms of `sides`."""
        height, width = self.sides(key)
        if height != width:
            raise self.refuse(key, "only a square is supported, so use an ONNX export")
        return height

    def number(self, key: str, minimum: float = 1e-30, maximum: float = MAX_COUNT) -> float:
        if type(value := self.get(key)) not in (int, float) or not minimum <= value <= maximum:
            raise self.refuse(key, f"it must be a number from {minimum:g} to {maximum:g}")
        return value

    def numbers(self, key: str) -> list[float]:
        values = value if isinstance(value := self.get(key), list) else [value]
        if not values or not all(type(value) in (int, float) and abs(value) <= MAX_COUNT for value in values):
            raise self.refuse(key, "it must be a number, or a list with one for each channel")
        return values

    def flag(self, key: str) -> bool:
        if (value := self.get(key)) not in (None, False, True):
            raise self.refuse(key, "it must be true or false")
        return bool(value)

    def choice(self, key: str, choices: Mapping[Any, T]) -> T:
        if isinstance(value := self.get(key), list | dict) or value not in choices:
            raise self.refuse(key, f"only these are supported: {', '.join(map(repr, choices))}")
        return choices[value]

    def activation(self, key: str) -> str:
        return self.choice(key, ACTIVATIONS)

    def refuse(self, key: str, reason: str = "that is not supported, so use an ONNX export") -> ConvnetError:
        return ConvnetError(f"{key} in {self.file} is {self.get(key)!r:.{MAX_SHOWN}}; {reason}.")


def _is_count(value: Any, minimum: int = 1) -> bool:
    return type(value) is int and minimum <= value <= MAX_COUNT
