"""CUDAMatrix: the methods that compute, on top of Storage."""

from cpython.object cimport PyObject

from cudamat.kernels cimport arguments as k
from cudamat.matrix.functions cimport binary, broadcast, either, product, reduction, total, unary
from cudamat.matrix.storage cimport Storage, current_device
from cudamat.ops cimport matrices

import math
import operator
import warnings

import numpy as np

from cudamat.matrix import errors, functions
from cudamat.runtime.dtypes import FLOAT32

cdef extern from "Python.h":
    ctypedef struct TypeWithDict "PyTypeObject":
        PyObject* tp_dict
    void PyType_Modified(TypeWithDict*)

cdef object seed_given = None


def set_class_attribute(name, value):
    """The original keeps `ones` and `rndInitialized` on the class, and Python cannot assign to a compiled one."""
    (<dict>(<TypeWithDict*>CUDAMatrix).tp_dict)[name] = value
    PyType_Modified(<TypeWithDict*>CUDAMatrix)


def empty(shape):
    """A matrix of zeros on the device."""
    cdef CUDAMatrix result = CUDAMatrix.__new__(CUDAMatrix)
    rows, columns = map(operator.index, shape)
    if min(rows, columns) < 0:
        raise errors.dimension_error(f"No matrix has shape {shape}.")
    result._buffer = result.device.zeros((rows * columns,), FLOAT32)
    result.rows, result.columns = rows, columns
    return result


cdef deprecated(str old, str new):
    warnings.warn(f"{old} is deprecated; use {new}.", DeprecationWarning, stacklevel=1)


cdef Storage fill_randomly(Storage x, bint normal):
    if seed_given is None:
        raise AttributeError("Call CUDAMatrix.init_random(seed) before drawing random numbers.")
    x.device.random_seed = seed_given
    matrices.random_fill(x.device, normal, x.data(), x.rows * x.columns)
    return x


cdef class CUDAMatrix(Storage):
    """A column-major float32 matrix on the GPU, or on the CPU where there is none.

    A method with a `target` writes there and returns it. Without one, elementwise methods work in place, while
    products, reductions, `sign` and `transpose` return a new matrix. `val` is a matrix of equal shape, or a number.
    """

    def __cinit__(self):
        self.device = current_device()

    def __init__(self, array, copy_to_device=True, copy_on_host=True, *, transpose=False):
        self._buffer = None
        self.bind(array, transpose, copy_on_host)
        if copy_to_device:
            self.copy_to_device()

    cdef Storage sibling(self):
        return CUDAMatrix.__new__(CUDAMatrix)

    @staticmethod
    def init_random(seed=0):
        """Starts the one stream of random numbers afresh."""
        global seed_given
        seed_given = int(seed) % 2**64
        current_device().random_draws = 0
        set_class_attribute("rndInitialized", 1)

    def fill_with_rand(self):
        """Uniform on (0, 1]."""
        return fill_randomly(self, False)

    def fill_with_randn(self):
        return fill_randomly(self, True)

    def assign(self, val):
        return binary(k.ASSIGN, self, val, None)

    def get_col_slice(self, first_col, last_col, target=None):
        """The view that `slice` gives or, with a target, a copy of it."""
        view = self.slice(first_col, last_col)
        return view if target is None else target.assign(view)

    def set_col_slice(self, first_col, last_col, mat):
        self.slice(first_col, last_col).assign(mat)
        return self

    def add(self, val, target=None):
        return binary(k.ADD, self, val, target)

    def subtract(self, val, target=None):
        return binary(k.SUBTRACT, self, val, target)

    def mult(self, val, target=None, scale_targets=0):
        return binary(k.MULTIPLY, self, val, target, 0, scale_targets)

    def divide(self, val, target=None):
        return binary(k.DIVIDE, self, val, target)

    def add_mult(self, Storage mat2 not None, alpha=None, *, mult=None):
        return binary(k.ADD_MULTIPLE, self, mat2, None, either("alpha", alpha, "mult", mult, 1))

    def subtract_mult(self, Storage mat2 not None, alpha=None, *, mult=None):
        return binary(k.ADD_MULTIPLE, self, mat2, None, -either("alpha", alpha, "mult", mult, 1))

    def add_mult_sign(self, Storage mat2 not None, mult=1.0):
        return binary(k.ADD_SIGN, self, mat2, None, mult)

    def assign_scalar(self, alpha):
        deprecated("assign_scalar", "assign")
        return self.assign(alpha)

    def add_scalar(self, alpha, target=None):
        deprecated("add_scalar", "add")
        return self.add(alpha, target)

    def mult_by_scalar(self, alpha, target=None):
        deprecated("mult_by_scalar", "mult")
        return self.mult(alpha, target)

    def div_by_scalar(self, alpha, target=None):
        deprecated("div_by_scalar", "divide")
        return self.divide(alpha, target)

    def add_col_vec(self, vec, target=None):
        return broadcast(k.ADD, k.COLUMN, self, vec, target)

    def add_col_mult(self, vec, mult, target=None):
        return broadcast(k.ADD_MULTIPLE, k.COLUMN, self, vec, target, mult)

    def mult_by_col(self, vec, target=None):
        return broadcast(k.MULTIPLY, k.COLUMN, self, vec, target)

    def div_by_col(self, vec, target=None):
        return broadcast(k.DIVIDE, k.COLUMN, self, vec, target)

    def add_row_vec(self, vec, target=None):
        return broadcast(k.ADD, k.ROW, self, vec, target)

    def add_row_mult(self, vec, mult, target=None):
        return broadcast(k.ADD_MULTIPLE, k.ROW, self, vec, target, mult)

    def mult_by_row(self, vec, target=None, scale_targets=0):
        return broadcast(k.MULTIPLY, k.ROW, self, vec, target, 0, scale_targets)

    def div_by_row(self, vec, target=None):
        return broadcast(k.DIVIDE, k.ROW, self, vec, target)

    def less_than(self, val, target=None):
        return binary(k.LESS, self, val, target, 0, 0, AttributeError)

    def less_than_eq(self, val, target=None):
        return binary(k.LESS_OR_EQUAL, self, val, target, 0, 0, AttributeError)

    def greater_than(self, val, target=None):
        return binary(k.GREATER, self, val, target, 0, 0, AttributeError)

    def greater_than_eq(self, val, target=None):
        return binary(k.GREATER_OR_EQUAL, self, val, target, 0, 0, AttributeError)

    def equals(self, val, target=None):
        return binary(k.EQUAL, self, val, target, 0, 0, AttributeError)

    def minimum(self, val, target=None):
        return binary(k.MINIMUM, self, val, target, 0, 0, AttributeError)

    def maximum(self, val, target=None):
        return binary(k.MAXIMUM, self, val, target, 0, 0, AttributeError)

    def upper_bound(self, val, target=None):
        return binary(k.UPPER_BOUND, self, val, target, 0, 0, AttributeError)

    def lower_bound(self, val, target=None):
        return binary(k.LOWER_BOUND, self, val, target, 0, 0, AttributeError)

    def reciprocal(self, target=None):
        return unary(k.RECIPROCAL, self, target)

    def apply_sigmoid(self, target=None):
        return unary(k.SIGMOID, self, target)

    def apply_tanh(self, target=None):
        return unary(k.TANH, self, target)

    def apply_sin(self, target=None):
        return unary(k.SINE, self, target)

    def apply_cos(self, target=None):
        return unary(k.COSINE, self, target)

    def upper_bound_mod(self, val, target=None):
        """Clips to [-val, val]. With a matrix, as in the original, only from above."""
        return binary(k.UPPER_BOUND if isinstance(val, Storage) else k.CLIP, self, val, target, 0, 0, AttributeError)

    def sign(self, target=None):
        return unary(k.SIGN, self, self.as_target(target, self.rows, self.columns))

    def dot(self, mat2, *arguments, **keywords):
        """dot(mat2, target=None), or the fork's dot(mat2, mult=1, target=None)."""
        return functions.dot(self, mat2, *arguments, **keywords)

    def add_dot(self, m1, m2, mult=1.0, beta=1.0):
        return product(m1, m2, self, mult, beta)

    def subtract_dot(self, m1, m2, mult=1.0, beta=1.0):
        return product(m1, m2, self, -mult, beta)

    def sum(self, axis=None, target=None, mult=1.0):
        """Axis 0 gives a row, axis 1 a column, and no axis a float."""
        return mult * total(k.SUM, self) if axis is None else reduction(k.SUM, self, axis, target, mult)

    def sum_along_cols(self, target=None, mult=1.0):
        return reduction(k.SUM, self, 1, target, mult)

    def add_sums(self, mat, axis, mult=1.0, beta=1.0):
        return reduction(k.SUM, mat, axis, self, mult, beta)

    def mean(self, axis, target=None):
        return functions.mean(self, axis, target)

    def sqsum(self, axis, target=None, mult=1.0):
        return reduction(k.SUM_OF_SQUARES, self, axis, target, mult)

    def add_sqsums(self, Storage mat not None, axis, mult=1.0, p=1.0):
        if axis in (0, 1):
            expected = mat.rows if axis else 1, 1 if axis else mat.columns
            assert self.shape == expected, f"Expected shape {expected}, but got {self.shape}."
        reduction(k.SUM_OF_SQUARES, mat, axis, self, mult, p)

    def max(self, axis, target=None):
        """NaN is skipped, here and in `min`, `argmax` and `argmin`."""
        return reduction(k.LARGEST, self, axis, target)

    def min(self, axis, target=None):
        return reduction(k.SMALLEST, self, axis, target)

    def argmax(self, axis, target=None):
        """The first of equals."""
        return reduction(k.LARGEST, self, axis, target, 1, 0, True)

    def argmin(self, axis, target=None):
        return reduction(k.SMALLEST, self, axis, target, 1, 0, True)

    def euclid_norm(self):
        squares = total(k.SUM_OF_SQUARES, self)
        if squares < 1e-25 or squares == math.inf:  # the squares may have left float32's range, though the norm has not
            return float(np.linalg.norm(self.duplicate().asarray().astype(np.float64)))
        return math.sqrt(squares)

    def manhattan_norm(self):
        return total(k.SUM_OF_MAGNITUDES, self)

    def allfinite(self):
        return math.isfinite(total(k.SUM_OF_MAGNITUDES, self))
