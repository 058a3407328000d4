"""Describes a kernel to the compiler, as a `.cu` file and the constants that specialize it."""

import math
from enum import Enum
from typing import NamedTuple

import numpy as np

from cudamat.runtime.dtypes import DType

Constant = bool | int | float | DType | Enum


class Kernel(NamedTuple):
    """Names the function `name` in `kernels/<family>/<name>.cu`. `shared_bytes` is its dynamic shared memory."""

    name: str
    source: str
    shared_bytes: int


def specialize(name: str, shared_bytes: int = 0, /, **constants: Constant) -> Kernel:
    """Returns the kernel `name`, with `constants` declared ahead of its source.

    `SHARED_BYTES` is declared too, so that a kernel can assert the size that it is launched with.
    """
    constants["SHARED_BYTES"] = shared_bytes
    declarations = "".join(_declare(key, value) for key, value in constants.items())
    return Kernel(name, f'#include "common/types.cuh"\n{declarations}#include "{name}.cu"\n', shared_bytes)


def _declare(name: str, value: Constant) -> str:
    if isinstance(value, DType):
        return f"using {name} = {value.c_name};\n"
    if isinstance(value, Enum):
        return _declare(name, value.value)
    if isinstance(value, np.generic):
        return _declare(name, value.item())
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};\n"
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"The kernel constant {name} is {value}.")
        return f"constexpr float {name} = {value!r};\n"
    return f"constexpr {'int' if abs(value) < 2**31 else 'i64'} {name} = {int(value)};\n"
