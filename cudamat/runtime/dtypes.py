"""Defines the element types of buffers, and converts them to and from NumPy, which has no bfloat16."""

from typing import NamedTuple

import numpy as np

from cudamat.runtime.halves import narrow, widen_float16


class DType(NamedTuple):
    name: str
    c_name: str
    storage: np.dtype

    def __repr__(self) -> str:
        return self.name

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Returns `values` in this type's storage format, rounded to nearest even."""
        if self is BFLOAT16 or (self is FLOAT16 and np.asarray(values).dtype == np.float32):
            return narrow(np.asarray(values, np.float32), self is BFLOAT16).view(self.storage)
        return np.asarray(values, self.storage)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Returns the values of stored bits. Both 16-bit float types widen to float32."""
        if self is BFLOAT16:
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return widen_float16(stored) if self is FLOAT16 else stored


FLOAT64 = DType("float64", "double", np.dtype(np.float64))
FLOAT32 = DType("float32", "float", np.dtype(np.float32))
FLOAT16 = DType("float16", "f16", np.dtype(np.float16))
BFLOAT16 = DType("bfloat16", "bf16", np.dtype(np.uint16))
UINT8 = DType("uint8", "u8", np.dtype(np.uint8))
INT32 = DType("int32", "int", np.dtype(np.int32))
INT64 = DType("int64", "i64", np.dtype(np.int64))
