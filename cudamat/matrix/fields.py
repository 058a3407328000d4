"""Emulates the C struct that upstream cudamat exposes as `matrix.mat`, whose fields programs read and set."""

import ctypes
import weakref
from collections.abc import Iterator
from typing import Any


class Size(tuple):
    """Tracks a matrix's shape through `reshape`, as upstream cudamat's C array does."""

    _matrix: weakref.ref

    def __new__(cls, matrix: Any) -> "Size":
        size = super().__new__(cls, matrix.shape)
        size._matrix = weakref.ref(matrix)
        return size

    def _now(self) -> tuple[int, ...]:
        matrix = self._matrix()
        return tuple(super().__iter__()) if matrix is None else matrix.shape

    def __getitem__(self, index: Any) -> Any:
        return self._now()[index]

    def __iter__(self) -> Iterator[int]:
        return iter(self._now())

    def __eq__(self, other: object) -> bool:
        return self._now() == other

    def __ne__(self, other: object) -> bool:
        return self._now() != other

    def __hash__(self) -> int:
        return hash(self._now())

    def __repr__(self) -> str:
        return repr(self._now())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._now(),)


class Fields:
    """Emulates `matrix.mat`. `data_host` and `on_host` may be set, but transfers always use `numpy_array`."""

    _matrix: Any
    _flipped: bool

    def __init__(self, matrix: Any, flipped: bool = False) -> None:
        vars(self).update(_matrix=matrix, _flipped=flipped)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "is_trans" and not self._flipped:
            self._matrix.set_trans(value)
        elif name in ("data_host", "on_host"):
            self._matrix._host_fields = (self._matrix._host_fields or {}) | {name: value}
        else:
            raise AttributeError(f"The field '{name}' cannot be set.")

    @property
    def on_host(self) -> int:
        return 1 if hasattr(self._matrix, "numpy_array") else (self._matrix._host_fields or {}).get("on_host", 0)

    @property
    def data_host(self) -> Any:
        host = getattr(self._matrix, "numpy_array", None)
        pointer = ctypes.cast(0 if host is None else host.ctypes.data, ctypes.POINTER(ctypes.c_float))
        return pointer or (self._matrix._host_fields or {}).get("data_host", pointer)

    @property
    def size(self) -> Size:
        return Size(self._matrix)

    @property
    def on_device(self) -> int:
        return int(self._matrix._buffer is not None)

    @property
    def data_device(self) -> int:
        return self._matrix._buffer.lend() if self.on_device else 0

    @property
    def owns_data(self) -> int:
        return int(not hasattr(self._matrix, "sliceof"))

    @property
    def is_trans(self) -> int:
        return int(self._flipped or self._matrix._transposed)


class Pointer:
    """Emulates `matrix.p_mat`. It reads like a ctypes pointer, but no C function can take it."""

    def __init__(self, contents: Fields) -> None:
        self.contents = contents

    def __getitem__(self, index: int) -> Fields:
        return [self.contents][index]
