"""Checks indices that are stored as float32, which holds every integer only up to 2^24.

A check downloads the indices, so it runs only along an axis that is long enough for an index to be rounded.
"""

import numpy as np

from cudamat.matrix.operands import buffer_of
from cudamat.matrix.storage import Storage
from cudamat.runtime.errors import CUDAMatException
from cudamat.runtime.memory import Buffer
from cudamat.runtime.work import refuse_while_recording

MAX_EXACT = 2**24


def check_given(indices: Storage, length: int) -> None:
    """Raises if an index into an axis of `length` may have been rounded. That includes 2^24, from 2^24 + 1."""
    if length <= MAX_EXACT:
        return
    values = _download(buffer_of(indices))
    sizes = np.abs(values)
    if (is_doubtful := (sizes >= MAX_EXACT) & (sizes <= np.float32(length))).any():
        raise CUDAMatException(
            f"The index {int(values[is_doubtful][0]):,} may have been rounded: a float32 index is exact only below "
            f"2^24 = {MAX_EXACT:,}. Index a slice of the matrix instead."
        )


def check_found(indices: Buffer) -> None:
    """Raises if float32 cannot hold one of these 64-bit indices."""
    values = _download(indices)
    if (is_rounded := values.astype(np.float32) != values).any():
        raise CUDAMatException(
            f"The result is the index {values[is_rounded][0]:,}, which float32 cannot hold exactly. Search slices of "
            f"at most 2^24 = {MAX_EXACT:,} elements instead."
        )


def _download(indices: Buffer) -> np.ndarray:
    refuse_while_recording(indices.device, "check that float32 indices into over 2^24 elements are exact")
    return indices.download()
