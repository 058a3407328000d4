"""Converts arrays between float32 and the 16-bit float types, several times faster than NumPy and without the GIL."""

from libc.stdint cimport uint16_t, uint32_t

import numpy as np

cdef extern from "halves.hpp" namespace "halves" nogil:
    void to_bfloat16(const uint32_t* floats, uint16_t* out, size_t count)
    void to_float16(const uint32_t* floats, uint16_t* out, size_t count)
    void from_float16(const uint16_t* stored, uint32_t* out, size_t count)


def narrow(values, bint is_bfloat16):
    """Returns the bits of float32 values that are rounded to nearest even, as uint16."""
    result = np.empty(np.shape(values), np.uint16)
    cdef const uint32_t[::1] floats = np.ravel(values).view(np.uint32)
    cdef uint16_t[::1] out = result.reshape(-1)
    if len(out):
        with nogil:
            (to_bfloat16 if is_bfloat16 else to_float16)(&floats[0], &out[0], out.shape[0])
    return result


def widen_float16(values):
    result = np.empty(np.shape(values), np.float32)
    cdef const uint16_t[::1] stored = np.ravel(values).view(np.uint16)
    cdef uint32_t[::1] out = result.reshape(-1).view(np.uint32)
    if len(out):
        with nogil:
            from_float16(&stored[0], &out[0], out.shape[0])
    return result
