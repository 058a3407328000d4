# cython: binding=False, embedsignature=True, embedsignature.format=clinic, auto_pickle=False
# With Cython's own binding, a method that is called through its class would not check the type of `self`.
"""Defines the base of `CUDAMatrix` that holds the data: shape, device memory, the host copy, and views."""

from cudamat.kernels.arguments cimport Block, i64
from cudamat.ops cimport matrices
from cudamat.runtime.memory cimport Buffer, Device

import math
import operator

import numpy as np

from cudamat.matrix import errors
from cudamat.matrix.fields import Fields, Pointer, Size
from cudamat.runtime.devices import get_device
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.work import refuse_while_recording

cdef Device chosen = None
matrix_class = transposed_class = None  # These are set to CUDAMatrix and TransposedCUDAMatrix once those are defined.


cdef Device current_device():
    global chosen
    if chosen is None:
        chosen = get_device()
    return chosen


def use_device(Device device=None):
    """Makes `device`, if given, the device of new matrices. Returns the device of new matrices."""
    global chosen
    chosen = chosen if device is None else device
    return current_device()


cpdef Storage matrix_on(Buffer buffer, shape):
    """Returns a matrix whose elements are those of a flat buffer."""
    cdef Storage result = matrix_class.__new__(matrix_class)
    result._buffer, result.device = buffer, buffer.device
    result.rows, result.columns = shape
    return result


def as_shape4d(shape):
    sizes = tuple(map(operator.index, shape))
    if len(sizes) not in (2, 4, 5):
        raise ValueError(f"A shape has 2, 4 or 5 sizes, and cannot be {shape}.")
    if min(sizes) < 0:
        raise errors.dimension_error(f"No matrix has shape {shape}.")
    return (sizes[0], 1, 1, sizes[1]) if len(sizes) == 2 else (*sizes[:3], math.prod(sizes[3:]))


def reformat(array, copy=True):
    """Returns `array` as float32 in Fortran order. With `copy=False` it is copied only if necessary."""
    return (np.array if copy else np.asarray)(array, dtype=np.float32, order="F")


cdef class Storage:
    cdef float* data(self) except NULL:
        if self._buffer is None:
            raise errors.generate_exception(errors.NOT_ON_DEVICE)
        return <float*>self._buffer.pointer()

    cdef Storage blank(self, i64 rows, i64 columns):
        """Returns an uninitialized matrix on the same device."""
        if (rows | columns) >> 27:  # The number of elements might overflow.
            return matrix_on(self.device.empty((<object>rows * columns,), FLOAT32), (rows, columns))
        return matrix_on(self.device.floats(rows * columns), (rows, columns))

    cdef Storage view(self, i64 start, i64 rows, i64 columns):
        self.data()
        cdef Storage result = matrix_on(self._buffer.view((rows * columns,), None, start), (rows, columns))
        result.sliceof = getattr(self, "sliceof", self)
        return result

    cdef Storage duplicate(self):
        cdef Storage result = self.blank(self.rows, self.columns)
        held = self._buffer  # Other threads run while a kernel compiles.
        cdef float* source = self.data()
        held.refresh()
        matrices.copy(self.device, source, result.data(), self.rows * self.columns)
        result._transposed, result._shape4d = self._transposed, self._shape4d
        result._is_mask, result._is_vector = self._is_mask, self._is_vector
        return result

    cdef Storage copy_if_overlapping(self, Storage target):
        """Returns this matrix or, if it overlaps `target`, a copy."""
        cdef float* own = self.data()
        cdef float* other = target.data()
        if own < other + target.rows * target.columns and other < own + self.rows * self.columns:
            return self.duplicate()
        return self

    cdef Storage as_target(self, target, i64 rows, i64 columns):
        """Returns `target` after checking that it has this shape, or a new matrix if it is None."""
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
        self.host_is_transposed, self._is_vector = transpose, False

    cdef i64 capacity(self) noexcept:
        """Returns how many elements its memory holds, which exceeds its size if `set_shape` or `overwrite` shrank it.
        """
        return self.rows * self.columns if self._buffer is None else self._buffer.length

    cdef oriented(self, host):
        """Returns a view of a host copy whose Fortran order is the matrix's. A program may have bound any array."""
        is_transposed = host.shape != self.shape or (self.host_is_transposed and self.rows == self.columns)
        return host.T if is_transposed and host.flags.c_contiguous else host

    cdef change_shape(self, i64 rows, i64 columns):
        """Changes the shape, and that of a host copy of the same size. `shape4d` is unchanged."""
        self._shape4d = self.shape4d
        host = getattr(self, "numpy_array", None)
        if host is not None and host.size in (rows * columns, self.rows * self.columns):
            host = self.oriented(host)
            self.numpy_array = host.reshape((rows, columns), order="F") if host.size == rows * columns else host
            self.host_is_transposed = False
        self.rows, self.columns, self._is_vector = rows, columns, False

    @property
    def shape(self):
        """Returns (m, n)."""
        return self.rows, self.columns

    @property
    def size(self):
        """Returns the shape, and not the number of elements, as upstream cudamat does. It follows later reshapes."""
        return Size(self)

    @property
    def mat(self):
        """Returns the fields of upstream cudamat's C struct. `data_host`, `on_host` and `is_trans` can be set."""
        return Fields(self)

    @property
    def p_mat(self):
        """Returns a stand-in for a pointer to `mat`. It cannot be passed to C."""
        return Pointer(self.mat)

    @property
    def shape4d(self):
        """Returns (samples, width, height, channels), for the convolution modules.

        It starts as (m, 1, 1, n), and reshaping does not change it.
        """
        return self._shape4d or (self.rows, 1, 1, self.columns)

    def set_shape4d(self, shape):
        """Sets `shape4d`. A fifth size, for time, is merged into the channels."""
        shape4d = as_shape4d(shape)
        if len(shape) > 2 and math.prod(shape4d) != self.rows * self.columns:
            raise AssertionError(f"A matrix of shape {self.shape} cannot hold {tuple(shape)}.")
        self._shape4d = shape4d
        return self

    @property
    def T(self):
        """Returns a `TransposedCUDAMatrix`: a view for matmuls, sums and expressions."""
        cdef Transposition result = Transposition.__new__(transposed_class)
        result.T = self
        return result

    def set_trans(self, is_trans):
        """Marks this matrix itself as transposed, for matmuls and sums."""
        self._transposed = bool(is_trans)

    def copy_to_device(self):
        """Uploads `numpy_array`, allocating device memory if there is none."""
        if self.device.tapes:
            refuse_while_recording(self.device, "upload a matrix")
        host, count = np.asarray(self.numpy_array, np.float32), self.rows * self.columns
        if host.size not in (count, self.capacity()):
            raise errors.dimension_error(f"numpy_array has shape {host.shape}, and the matrix {self.shape}.")
        if self._buffer is None:
            self._buffer = self.device.empty((count,), FLOAT32)
        buffer = self._buffer.unshared()  # This keeps the memory alive, as other threads run during the copy.
        if count:
            buffer.refresh()
            self.device.copy_in(buffer.address, self.oriented(host).ravel("F")[:count])
            buffer.write_back()

    def copy_to_host(self):
        """Downloads into `numpy_array`, which is created on first use and overwritten afterward."""
        if self.device.tapes:
            refuse_while_recording(self.device, "read a matrix, or a number computed from one,")
        self.data()
        buffer = self._buffer
        host = getattr(self, "numpy_array", None)
        if host is None or host.size != self.rows * self.columns or not host.flags.writeable:
            host = self.numpy_array = np.empty(self.shape, np.float32, "F")
            self.host_is_transposed = False
        host = self.oriented(host)
        destination = host if host.flags.f_contiguous and host.dtype == np.float32 else np.empty(
            host.shape, np.float32, "F"
        )
        if host.size:
            buffer.refresh()
            self.device.copy_out(destination, buffer.address)
        if destination is not host:
            host[...] = destination

    def asarray(self):
        """Downloads, and returns `numpy_array` itself: the next download changes it."""
        self.copy_to_host()
        return self.numpy_array

    def free_device_memory(self):
        """Frees the memory now, or when its last view is deleted. Does nothing to a view."""
        if not hasattr(self, "sliceof"):
            if self._has_longer_host():
                self.numpy_array, self.host_is_transposed = self._host_values(), False
            self._buffer = None

    def reshape(self, shape):
        """Reshapes in place and in Fortran order, without moving data. One side may be -1."""
        if isinstance(shape, int):
            raise TypeError("This method takes two sizes, and works in place in Fortran order; np.reshape is NumPy's.")
        rows, columns = map(operator.index, shape)
        count = self.rows * self.columns
        if min(rows, columns) == -1 and max(rows, columns) > 0:
            assert count % max(rows, columns) == 0, f"Cannot reshape {self.shape} to {shape}."
            rows, columns = (count // columns, columns) if rows == -1 else (rows, count // rows)
        if rows * columns != count or min(rows, columns) < 0:
            raise errors.dimension_error(f"Cannot reshape {self.shape} to {shape}.")
        self.change_shape(rows, columns)
        return self

    def set_shape(self, shape):
        """Works like `reshape`, for any shape that fits the matrix's memory."""
        rows, columns = map(operator.index, shape)
        if min(rows, columns) < 0 or rows * columns > self.capacity():
            raise errors.dimension_error(f"Memory for {self.capacity()} elements cannot hold shape {shape}.")
        self.change_shape(rows, columns)
        return self

    def overwrite(self, array, copy_to_device=True, transpose=False):
        """Takes the shape and contents of an array that is no larger, in the same device memory."""
        if not isinstance(array, np.ndarray) or array.size > self.rows * self.columns:
            raise AssertionError(f"Expected a NumPy array of at most {self.rows * self.columns} elements.")
        if copy_to_device:
            refuse_while_recording(self.device, "upload a matrix")
        self._shape4d = self.shape4d
        self.bind(array, transpose, True)
        if copy_to_device:
            self.copy_to_device()

    def _has_longer_host(self):
        """Returns whether the host copy still has the size from before `set_shape` shrank the matrix."""
        return hasattr(self, "numpy_array") and np.size(self.numpy_array) == self.capacity() > self.rows * self.columns

    def _host_values(self):
        host = self.oriented(self.numpy_array)
        return host.ravel("F")[:self.rows * self.columns].reshape(self.shape, order="F")

    def _element(self, i64 row, i64 col):
        if not (0 <= row < self.rows and 0 <= col < self.columns):
            raise errors.dimension_error(f"A matrix of shape {self.shape} has no element {(row, col)}.")
        return self.view(row + self.rows * col, 1, 1)

    def read_value(self, row, col):
        """Returns one element, as a float."""
        return self._element(row, col).asarray().item()

    def write_value(self, row, col, val):
        """Sets one element."""
        self._element(row, col).assign(val)
        return self

    def copy(self, include_host=False):
        """Returns a new matrix with the same values. `include_host` copies `numpy_array` too."""
        cdef Storage result = self.duplicate()
        if include_host and self._has_longer_host():
            result.numpy_array = self._host_values().copy("F")
        elif include_host and hasattr(self, "numpy_array"):
            result.numpy_array, result.host_is_transposed = self.numpy_array.copy("K"), self.host_is_transposed
        return result

    def col_slice(self, i64 first_col, i64 last_col):
        """Returns a view of columns [first_col, last_col)."""
        self.refuse_transposed()
        check_range(first_col, last_col, self.columns)
        return self.view(first_col * self.rows, self.rows, last_col - first_col)

    def slice(self, i64 first_col, i64 last_col, include_host=False):
        """Returns a view of columns [first_col, last_col) or, for a column vector, of those rows.

        The view's `sliceof` is the matrix that owns the memory.
        """
        cdef bint by_rows = self.columns == 1 and self.rows > 1
        if by_rows:
            self.refuse_transposed()
            check_range(first_col, last_col, self.rows)
        result = self.view(first_col, last_col - first_col, 1) if by_rows else self.col_slice(first_col, last_col)
        if include_host and hasattr(self, "numpy_array"):
            host = self._host_values() if self._has_longer_host() else self.oriented(self.numpy_array)
            result.numpy_array = host[first_col:last_col] if by_rows else host[:, first_col:last_col]
        return result

    def get_row_slice(self, i64 start, i64 end, target=None):
        """Returns a copy of rows [start, end)."""
        check_range(start, end, self.rows)
        cdef Storage out = self.as_target(target, end - start, self.columns), source = self.copy_if_overlapping(out)
        copy_block(source, out, Block(source.data() + start, out.data(), self.rows, out.rows, out.rows, out.columns, 0))
        return out

    def set_row_slice(self, i64 start, i64 end, Storage mat):
        """Copies `mat` into rows [start, end)."""
        check_range(start, end, self.rows)
        self.expect(mat, end - start, self.columns)
        mat = mat.copy_if_overlapping(self)
        copy_block(mat, self, Block(mat.data(), self.data() + start, mat.rows, self.rows, mat.rows, mat.columns, 0))
        return self

    def transpose(self, target=None):
        """Returns a transposed copy."""
        cdef Storage out = self.as_target(target, self.columns, self.rows), source = self.copy_if_overlapping(out)
        copy_block(source, out, Block(source.data(), out.data(), self.rows, out.rows, self.rows, self.columns, 1))
        return out


cdef class Transposition:
    """Is the base of `TransposedCUDAMatrix`. Its own `T` is the matrix, whose shape it follows."""

    def __init__(self):
        raise TypeError("Use the attribute T of a CUDAMatrix.")

    @property
    def mat(self):
        return Fields(self.T, flipped=True)

    @property
    def p_mat(self):
        return Pointer(self.mat)

    @property
    def shape(self):
        return self.T.columns, self.T.rows


cdef tuple prepare(Storage first, Storage second, Storage third):
    """Refreshes an op's operands, of which the last two may be None, and returns their buffers.

    The caller holds those until it has submitted the op, because other threads run while a kernel compiles.
    """
    cdef Buffer one = first._buffer
    cdef Buffer two = one if second is None else second._buffer, three = one if third is None else third._buffer
    one.refresh()
    if two is not one:
        two.refresh()
    if three is not one:
        three.refresh()
    return one, two, three


cdef copy_block(Storage source, Storage out, Block op):
    held = prepare(out, source, None)
    matrices.copy_block(out.device, op)
    (<Buffer>held[0]).write_back()


cdef check_range(i64 first, i64 last, i64 size):
    if not 0 <= first < last <= size:
        raise errors.dimension_error(f"[{first}, {last}) is empty, or is not within [0, {size}).")
