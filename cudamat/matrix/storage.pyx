"""The half of CUDAMatrix that holds numbers: shape, device memory, the host copy, and views."""

from cudamat.kernels.arguments cimport ASSIGN, MATRIX, Elementwise, i64
from cudamat.ops cimport matrices
from cudamat.runtime.memory cimport Buffer, Device

import operator

import numpy as np

from cudamat.matrix import errors
from cudamat.matrix.fields import Fields
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32

cdef Device chosen = None


cdef Device current_device():
    global chosen
    if chosen is None:
        chosen = get_device()
    return chosen


def use_device(Device device=None):
    """Makes `device`, if given, the home of new matrices. Returns their home."""
    global chosen
    chosen = chosen if device is None else device
    return current_device()


def reformat(array, copy=True):
    """`array` as float32 in Fortran order. With `copy=False` it is copied only if it must be."""
    return (np.array if copy else np.asarray)(array, dtype=np.float32, order="F")


cdef class Storage:
    cdef float* data(self) except NULL:
        if self._buffer is None:
            raise errors.generate_exception(errors.NOT_ON_DEVICE)
        return <float*>self._buffer.pointer()

    cdef Storage sibling(self):
        """A new matrix without contents. CUDAMatrix makes it one of its own kind."""
        return Storage.__new__(Storage)

    cdef Storage blank(self, i64 rows, i64 columns):
        """A matrix on the same device, with arbitrary values."""
        cdef Storage result = self.sibling()
        result._buffer = self.device.empty((<object>rows * columns,), FLOAT32)
        result.device, result.rows, result.columns = self.device, rows, columns
        return result

    cdef Storage view(self, i64 start, i64 rows, i64 columns):
        cdef Storage result = self.sibling()
        self.data()
        result._buffer = self._buffer.view((rows * columns,), None, start)
        result.device, result.rows, result.columns = self.device, rows, columns
        result.sliceof = getattr(self, "sliceof", self)
        return result

    cdef Storage duplicate(self):
        cdef Storage result = self.blank(self.rows, self.columns)
        cdef Elementwise op = Elementwise(
            self.data(), self.data(), result.data(), self.rows, self.rows * self.columns, 0, 0, 0
        )
        matrices.elementwise(self.device, ASSIGN, MATRIX, op)
        result._transposed = self._transposed
        return result

    cdef Storage apart_from(self, Storage target):
        """This matrix or, if writing `target` would change it, a copy."""
        cdef float* own = self.data()
        cdef float* other = target.data()
        if own < other + target.rows * target.columns and other < own + self.rows * self.columns:
            return self.duplicate()
        return self

    cdef Storage as_target(self, target, i64 rows, i64 columns):
        """`target` if it has this shape; a new matrix if it is None."""
        if target is None:
            return self.blank(rows, columns)
        self.expect(target, rows, columns)
        return target

    cdef expect(self, Storage other, i64 rows, i64 columns):
        """Checks that `other` can take part in an operation with this matrix, and has this shape."""
        if other is None:
            raise TypeError("Expected a CUDAMatrix, but got None.")
        self.data()
        other.data()
        if other.rows != rows or other.columns != columns:
            raise errors.dimension_error(f"Expected shape {(rows, columns)}, but got {other.shape}.")
        if other.device is not self.device:
            raise errors.CUDAMatException(f"One matrix is on {self.device} and another on {other.device}.")

    cdef refuse_transposed(self):
        if self._transposed:
            raise errors.generate_exception(errors.TRANSPOSED)

    cdef bind(self, array, bint transpose, bint copy):
        """Takes the shape of `array`, and keeps it as the host copy."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"A CUDAMatrix is made from a NumPy array, not from {type(array).__name__}.")
        if array.ndim != 2:
            raise IndexError(f"A CUDAMatrix is made from a 2-D array, not from one of shape {array.shape}.")
        self.numpy_array = np.ascontiguousarray(array, np.float32) if transpose else reformat(array, copy)
        self.rows, self.columns = array.shape[::-1] if transpose else array.shape
        self.host_is_transposed = transpose

    @property
    def shape(self):
        return self.rows, self.columns

    @property
    def size(self):
        """The shape, as in the original: not a count."""
        return self.rows, self.columns

    @property
    def mat(self):
        return Fields(self)

    @property
    def T(self):
        """The same memory, read as the transpose by products and sums."""
        cdef TransposedCUDAMatrix result = TransposedCUDAMatrix.__new__(TransposedCUDAMatrix)
        result.parent = self
        return result

    def set_trans(self, is_trans):
        """Marks this matrix itself as transposed, for products and sums."""
        self._transposed = bool(is_trans)

    def copy_to_device(self):
        """Uploads `numpy_array`, allocating device memory if there is none."""
        host = np.asarray(self.numpy_array, np.float32)
        if host.size != self.rows * self.columns:
            raise errors.dimension_error(f"numpy_array has shape {host.shape}, and the matrix {self.shape}.")
        if self._buffer is None:
            self._buffer = self.device.empty((host.size,), FLOAT32)
        if host.size:
            self.device.copy_in(<size_t>self.data(), host.ravel("C" if self.host_is_transposed else "F"))

    def copy_to_host(self):
        """Downloads into `numpy_array`, which is made on first use and overwritten after."""
        cdef size_t address = <size_t>self.data()
        host = getattr(self, "numpy_array", None)
        if host is None or host.size != self.rows * self.columns or not host.flags.writeable:
            host = self.numpy_array = np.empty(self.shape, np.float32, "F")
            self.host_is_transposed = False
        host = host.T if self.host_is_transposed else host
        landing = host if host.flags.f_contiguous and host.dtype == np.float32 else np.empty(
            host.shape, np.float32, "F"
        )
        if host.size:
            self.device.copy_out(landing, address)
        if landing is not host:
            host[...] = landing

    def asarray(self):
        """Downloads, and returns `numpy_array` itself: the next download changes it."""
        self.copy_to_host()
        return self.numpy_array

    def free_device_memory(self):
        """Gives the memory up now, or when the last view of it goes. Does nothing to a view."""
        if not hasattr(self, "sliceof"):
            self._buffer = None

    def reshape(self, shape):
        """In place and in Fortran order, moving nothing. One side may be -1."""
        rows, columns = map(operator.index, shape)
        count = self.rows * self.columns
        if min(rows, columns) == -1 and max(rows, columns) > 0:
            assert count % max(rows, columns) == 0, f"Cannot reshape {self.shape} to {shape}."
            rows, columns = (count // columns, columns) if rows == -1 else (rows, count // rows)
        if rows * columns != count or min(rows, columns) < 0:
            raise errors.dimension_error(f"Cannot reshape {self.shape} to {shape}.")
        self.rows, self.columns = rows, columns
        host = getattr(self, "numpy_array", None)
        if host is not None and host.size == count:
            self.numpy_array = (host.T if self.host_is_transposed else host).reshape((rows, columns), order="F")
            self.host_is_transposed = False
        return self

    def copy(self, include_host=False):
        cdef Storage result = self.duplicate()
        if include_host and hasattr(self, "numpy_array"):
            result.numpy_array, result.host_is_transposed = self.numpy_array.copy("K"), self.host_is_transposed
        return result

    def col_slice(self, i64 first_col, i64 last_col):
        """A view of columns [first_col, last_col)."""
        self.refuse_transposed()
        check_range(first_col, last_col, self.columns)
        return self.view(first_col * self.rows, self.rows, last_col - first_col)

    def slice(self, i64 first_col, i64 last_col, include_host=False):
        """A view of columns [first_col, last_col); of a column vector, those rows."""
        cdef bint by_rows = self.columns == 1 and self.rows > 1
        if by_rows:
            self.refuse_transposed()
            check_range(first_col, last_col, self.rows)
        result = self.view(first_col, last_col - first_col, 1) if by_rows else self.col_slice(first_col, last_col)
        if include_host and hasattr(self, "numpy_array"):
            host = self.numpy_array.T if self.host_is_transposed else self.numpy_array
            result.numpy_array = host[first_col:last_col] if by_rows else host[:, first_col:last_col]
        return result

    def get_row_slice(self, i64 start, i64 end, target=None):
        """A copy of rows [start, end)."""
        check_range(start, end, self.rows)
        cdef Storage out = self.as_target(target, end - start, self.columns), source = self.apart_from(out)
        matrices.copy_block(
            self.device, source.data() + start, self.rows, out.data(), out.rows, out.rows, out.columns, False
        )
        return out

    def set_row_slice(self, i64 start, i64 end, Storage mat):
        check_range(start, end, self.rows)
        self.expect(mat, end - start, self.columns)
        mat = mat.apart_from(self)
        matrices.copy_block(
            self.device, mat.data(), mat.rows, self.data() + start, self.rows, mat.rows, mat.columns, False
        )
        return self

    def transpose(self, target=None):
        """A transposed copy."""
        cdef Storage out = self.as_target(target, self.columns, self.rows), source = self.apart_from(out)
        matrices.copy_block(self.device, source.data(), self.rows, out.data(), out.rows, self.rows, self.columns, True)
        return out


cdef class TransposedCUDAMatrix:
    """What `matrix.T` gives. It follows its matrix's shape, and keeps it alive."""

    def __init__(self):
        raise TypeError("Use the attribute T of a CUDAMatrix.")

    @property
    def mat(self):
        return Fields(self.parent, flipped=True)


cdef check_range(i64 first, i64 last, i64 size):
    if not 0 <= first < last <= size:
        raise errors.dimension_error(f"[{first}, {last}) is empty, or is not within [0, {size}).")
