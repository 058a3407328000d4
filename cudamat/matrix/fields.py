"""Stands in for the C struct that the original kept as `matrix.mat`, whose fields programs read and set."""

import ctypes
from typing import Any


class Fields:
    """`data_host` and `on_host` may be set, to no effect: transfers use whatever array `numpy_array` names."""

    def __init__(self, matrix: Any, flipped: bool = False) -> None:
        self._matrix, self._flipped = matrix, flipped
        host = getattr(matrix, "numpy_array", None)
        self.on_host = int(host is not None)
        self.data_host = ctypes.cast(0 if host is None else host.ctypes.data, ctypes.POINTER(ctypes.c_float))

    @property
    def size(self) -> tuple[int, int]:
        return self._matrix.shape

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
    """`matrix.p_mat`. It reads as a ctypes pointer does, but no C function can take it."""

    def __init__(self, contents: Fields) -> None:
        self.contents = contents

    def __getitem__(self, index: int) -> Fields:
        return [self.contents][index]
