"""Implements sparse matrices, for matmuls with dense ones."""

from typing import Any

import numpy as np

from cudamat.matrix import errors, storage
from cudamat.matrix.cudamatrix import CUDAMatrix
from cudamat.matrix.operands import expect, new_or, refuse_transposed, run, shape_of
from cudamat.runtime.dtypes import FLOAT32, INT64
from cudamat.runtime.memory import Buffer
from cudamat.runtime.work import refuse_while_recording


class SparseCUDAMatrix:
    """Holds a SciPy CSR matrix on the device. `scipy_array` is its float32 copy on the host."""

    def __init__(self, array: Any, copy_to_device: bool = True, copy_on_host: bool = True) -> None:
        if getattr(array, "format", None) != "csr" or array.ndim != 2:
            raise AssertionError(f"Expected a SciPy CSR matrix, but got {type(array).__name__}: use .tocsr().")
        self.scipy_array = array.astype(np.float32, copy=bool(copy_on_host))
        self._shape: tuple[int, int] = array.shape
        self._buffers: list[Buffer] = []
        if copy_to_device:
            self.copy_to_device()

    @property
    def size(self) -> tuple[int, int]:
        """Returns the shape, and not the number of elements, as Toronto's fork does."""
        return self._shape

    shape = size

    def copy_to_device(self) -> None:
        """Uploads `scipy_array`, after checking its indices."""
        host, device = self.scipy_array, storage.use_device()
        refuse_while_recording(device, "upload a matrix")
        starts, columns, (height, width) = host.indptr, host.indices, host.shape
        is_ordered = len(starts) == height + 1 and starts[0] == 0 and (np.diff(starts) >= 0).all()
        if (
            not is_ordered
            or starts[-1] > min(len(columns), len(host.data))
            or ((columns < 0) | (columns >= width)).any()
        ):
            raise errors.dimension_error(f"The indices of this CSR matrix do not fit its shape, {host.shape}.")
        self._buffers = [device.array(starts, INT64), device.array(columns, INT64), device.array(host.data, FLOAT32)]
        self._shape = host.shape


def sparse_dot(
    sparse_mat: SparseCUDAMatrix, dense_mat: CUDAMatrix, mult: float = 1.0, target: CUDAMatrix | None = None
) -> CUDAMatrix:
    """Returns mult * sparse_mat * dense_mat, in `target` or a new matrix."""
    if not isinstance(sparse_mat, SparseCUDAMatrix):
        raise TypeError(f"Expected a SparseCUDAMatrix, but got {type(sparse_mat).__name__}.")
    if not sparse_mat._buffers:
        raise errors.generate_exception(errors.NOT_ON_DEVICE)
    (rows, depth), columns = sparse_mat.size, shape_of(dense_mat)[1]
    refuse_transposed(expect(dense_mat, (depth, columns)))
    out, cost = new_or(target, dense_mat, (rows, columns)), 1 + sparse_mat._buffers[2].length // max(rows, 1)
    run("sparse_matmul", out.shape, *sparse_mat._buffers, dense_mat, out, depth, mult, cost=cost)
    return out
