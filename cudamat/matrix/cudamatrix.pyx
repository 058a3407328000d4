# cython: binding=False, embedsignature=True, embedsignature.format=clinic, auto_pickle=False
# distutils: define_macros=CYTHON_USE_TYPE_SPECS=1
# With Cython's own binding, a method that is called through its class would not check the type of `self`. Type specs
# let programs assign to the class, as they could in upstream cudamat.
"""Defines `CUDAMatrix`, which adds the methods that compute to `Storage`."""

from cudamat.kernels cimport arguments as k
from cudamat.matrix.functions cimport (
    binary, broadcast, either, is_real, matmul, reduction, total, unary, with_matrix, with_random
)
from cudamat.matrix.slices cimport Slice, slice_of, try_slices
from cudamat.matrix.storage cimport Storage, current_device, matrix_on

import math
import warnings

import numpy as np

from cudamat.matrix import capsules, exchange, functions, indexing, lines, patches, pickling, sampling, softmax, storage
from cudamat.matrix.array_like import reductions, selection
from cudamat.matrix.array_like.operators import ArrayLike
from cudamat.ops import matrices
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.work import refuse_while_recording

MAX_PRINTED_ELEMENTS = 1000


def empty(shape):
    """Returns a matrix of zeros on the device. Four or five sizes give a row per sample, and set `shape4d`."""
    shape4d = storage.as_shape4d(shape)
    cdef Storage result = matrix_on(
        current_device().empty((math.prod(shape4d),), FLOAT32), (shape4d[0], math.prod(shape4d[1:]))
    )
    result._shape4d = shape4d
    result._buffer.zero()
    return result.assign(0) if result.device.tapes else result  # Each replay must clear it too.


cdef deprecated(str old, str new):
    warnings.warn(f"{old} is deprecated; use {new}.", DeprecationWarning, stacklevel=1)


cdef operate(int formula, Storage x, other, str method, bint in_place=False):
    """Runs an operator on a number or on a matrix of equal shape at once, and leaves other cases to `ArrayLike`."""
    cdef Storage matrix = other if isinstance(other, Storage) else None
    is_plain = is_real(other) if matrix is None else matrix.rows == x.rows and matrix.columns == x.columns
    if not is_plain:
        return getattr(ArrayLike, method)(x, other)
    x.refuse_transposed()
    x._is_mask &= not in_place
    x.data()
    if in_place and x._buffer.memory.origin is not None and slice_of(x).try_apply(formula, other):
        return x
    cdef Storage result = binary(formula, x, other, None if in_place else x.blank(x.rows, x.columns))
    result._is_vector = x._is_vector and (in_place or matrix is None or matrix._is_vector)
    return result


cdef along(int reducer, Storage x, axis, target, dict options, like_numpy, float mult=1, bint wants_index=False):
    """Reduces axis 0 or 1 as upstream cudamat does, and leaves other calls to the function `like_numpy`."""
    if options or (axis != 0 and axis != 1):
        result = like_numpy(x, axis, **{"out": target, **options})
        return result if mult == 1 else result.__imul__(mult) if isinstance(result, Storage) else result * mult
    cdef Storage line = reduction(reducer, x, axis, target, mult, 0, wants_index)
    line._is_vector |= target is None
    return line


cdef class CUDAMatrix(Storage):
    """Holds a column-major float32 matrix on the GPU, or on the CPU where there is none.

    `CUDAMatrix(array, copy_to_device=True, copy_on_host=True, *, transpose=False, shape=None)` makes one from a 2-D
    NumPy array. `transpose` takes a C-order array as its transpose, and `shape` sets `shape4d`.

    The methods follow these rules, in which x is the matrix and (m, n) its shape:

    - A method with a `target` writes there and returns it. The target may overlap any input.
    - Without a target, a method works in place, unless it says that it returns a new matrix.
    - `val` is a matrix of x's shape, or a real number. Shapes must match exactly, and ranges are half-open.
    - An old target that is scaled by 0 is not read.
    - Reductions, norms and norm limits are right at any length, even where the squares of the values are
      outside float32's range. Those that return a Python number have float64's range. Matmuls sum in float32.

    `numpy_array` is the host copy, which only transfers change. A matrix that was made on the device has none until it
    is downloaded.
    """

    def __cinit__(self):
        self.device = current_device()

    def __init__(self, array, copy_to_device=True, copy_on_host=True, *, transpose=False, shape=None):
        self._buffer, self._shape4d, self.device = None, None, current_device()
        self.bind(array, transpose, copy_on_host)
        if shape is not None:
            self.set_shape4d(shape)
        if copy_to_device:
            self.copy_to_device()

    def __repr__(self):
        details = f"shape={self.shape}, device='{self.device}'" + ", transposed=True" * self._transposed
        if self._buffer is None:
            return f"CUDAMatrix({details}, on_device=False)"
        if self.device.tapes or not 0 < self.rows * self.columns <= MAX_PRINTED_ELEMENTS:
            return f"CUDAMatrix({details})"
        return f"CUDAMatrix({np.array2string(self.__array__(), separator=', ', prefix='CUDAMatrix(')}, {details})"

    def __reduce__(self):
        return pickling.reduce(self)

    def __setstate__(self, state):
        pickling.restore(self, state)

    @property
    def __cuda_array_interface__(self):
        return exchange.cuda_array_interface(self)

    def __getitem__(self, key):
        cdef Slice found = try_slices(self, key)
        return selection.get_item(self, key) if found is None else found.view(self)

    def __setitem__(self, key, value):
        cdef Slice found = try_slices(self, key)
        if found is None or not found.try_apply(k.ASSIGN, value):
            selection.set_item(self, key, value)

    def __add__(self, other):
        return operate(k.ADD, self, other, "__add__")

    def __radd__(self, other):
        return operate(k.ADD, self, other, "__radd__")

    def __iadd__(self, other):
        return operate(k.ADD, self, other, "__iadd__", True)

    def __sub__(self, other):
        return operate(k.SUBTRACT, self, other, "__sub__")

    def __rsub__(self, other):
        return operate(k.SUBTRACT_FROM, self, other, "__rsub__")

    def __isub__(self, other):
        return operate(k.SUBTRACT, self, other, "__isub__", True)

    def __mul__(self, other):
        return operate(k.MULTIPLY, self, other, "__mul__")

    def __rmul__(self, other):
        return operate(k.MULTIPLY, self, other, "__rmul__")

    def __imul__(self, other):
        return operate(k.MULTIPLY, self, other, "__imul__", True)

    def __truediv__(self, other):
        return operate(k.DIVIDE, self, other, "__truediv__")

    def __rtruediv__(self, other):
        return operate(k.DIVIDE_INTO, self, other, "__rtruediv__")

    def __itruediv__(self, other):
        return operate(k.DIVIDE, self, other, "__itruediv__", True)

    def __neg__(self):
        return operate(k.MULTIPLY, self, -1, "__mul__")

    @staticmethod
    def init_random(seed=0):
        """Seeds the random numbers and sets `CUDAMatrix.rndInitialized`. Call it before drawing any."""
        refuse_while_recording(current_device(), "seed the random numbers")
        matrices.start_random_stream(int(seed) % 2**64)
        setattr(CUDAMatrix, "rndInitialized", 1)

    def fill_with_rand(self):
        """Fills the matrix with numbers that are uniform on (0, 1]."""
        return with_random(k.ASSIGN, k.UNIFORM, self, None)

    def fill_with_randn(self):
        """Fills the matrix with standard normal numbers."""
        return with_random(k.ASSIGN, k.NORMAL, self, None)

    def dropout(self, dropprob, val=0.0, scale=1.0):
        """Sets each element to `val` with probability `dropprob`, and multiplies the others by `scale`."""
        return with_random(k.DROP, k.UNIFORM, self, None, dropprob, val, scale)

    def sample_bernoulli(self, target=None):
        """Draws 1 with probability x, and else 0. All samplers return x, even when given a target."""
        return with_random(k.ABOVE_DRAW, k.UNIFORM, self, target)

    def sample_bernoulli_tanh(self, target=None):
        """Draws 1 with probability (1 + x) / 2, and else 0."""
        return with_random(k.BELOW_HALF_RAISED, k.UNIFORM, self, target)

    def sample_gaussian(self, mult=1.0, target=None):
        """Draws normal numbers with x as the means, and `mult` as the standard deviation."""
        return with_random(k.ADD_MULTIPLE, k.NORMAL, self, target, mult)

    def perturb_energy_for_softmax_sampling(self, target=None):
        """Adds Gumbel noise to x."""
        return with_random(k.ADD_GUMBEL, k.UNIFORM, self, target)

    def perturb_prob_for_softmax_sampling(self, target=None):
        """Divides x by exponential noise."""
        return with_random(k.DIVIDE_BY_EXPONENTIAL, k.UNIFORM, self, target)

    def assign(self, val):
        """Fills the matrix with a number, or copies another matrix into it."""
        return binary(k.ASSIGN, self, val, None)

    def get_col_slice(self, first_col, last_col, target=None):
        """Returns the view that `slice` gives or, with a target, a copy of it."""
        view = self.slice(first_col, last_col)
        return view if target is None else target.assign(view)

    def set_col_slice(self, first_col, last_col, mat):
        """Copies `mat` into columns [first_col, last_col)."""
        self.slice(first_col, last_col).assign(mat)
        return self

    def add(self, val, target=None):
        """Computes x + val."""
        return binary(k.ADD, self, val, target)

    def subtract(self, val, target=None):
        """Computes x - val."""
        return binary(k.SUBTRACT, self, val, target)

    def mult(self, val, target=None, scale_targets=0):
        """Computes x * val + scale_targets * target, elementwise."""
        return binary(k.MULTIPLY, self, val, target, 0, scale_targets)

    def divide(self, val, target=None):
        """Computes x / val."""
        return binary(k.DIVIDE, self, val, target)

    def add_mult(self, Storage mat2 not None, alpha=None, *, mult=None):
        """Adds alpha * mat2 to x. The factor is 1 by default, and may also be named `mult`."""
        return binary(k.ADD_MULTIPLE, self, mat2, None, either("alpha", alpha, "mult", mult, 1))

    def subtract_mult(self, Storage mat2 not None, alpha=None, *, mult=None):
        """Subtracts alpha * mat2 from x. The factor is 1 by default, and may also be named `mult`."""
        return binary(k.ADD_MULTIPLE, self, mat2, None, -<float>either("alpha", alpha, "mult", mult, 1))

    def add_mult_sign(self, Storage mat2 not None, mult=1.0):
        """Adds mult * sign(mat2) to x."""
        return binary(k.ADD_SIGN, self, mat2, None, mult)

    def assign_scalar(self, alpha):
        """Is a deprecated name of `assign`."""
        deprecated("assign_scalar", "assign")
        return self.assign(alpha)

    def add_scalar(self, alpha, target=None):
        """Is a deprecated name of `add`."""
        deprecated("add_scalar", "add")
        return self.add(alpha, target)

    def mult_by_scalar(self, alpha, target=None):
        """Is a deprecated name of `mult`."""
        deprecated("mult_by_scalar", "mult")
        return self.mult(alpha, target)

    def div_by_scalar(self, alpha, target=None):
        """Is a deprecated name of `divide`."""
        deprecated("div_by_scalar", "divide")
        return self.divide(alpha, target)

    def add_col_vec(self, vec, target=None):
        """Adds an (m, 1) vector to each column."""
        return broadcast(k.ADD, k.COLUMN, self, vec, target)

    def add_col_mult(self, vec, mult, target=None):
        """Adds `mult` times an (m, 1) vector to each column."""
        return broadcast(k.ADD_MULTIPLE, k.COLUMN, self, vec, target, mult)

    def mult_by_col(self, vec, target=None):
        """Multiplies each column by an (m, 1) vector."""
        return broadcast(k.MULTIPLY, k.COLUMN, self, vec, target)

    def div_by_col(self, vec, target=None):
        """Divides each column by an (m, 1) vector."""
        return broadcast(k.DIVIDE, k.COLUMN, self, vec, target)

    def add_row_vec(self, vec, target=None):
        """Adds a (1, n) vector to each row."""
        return broadcast(k.ADD, k.ROW, self, vec, target)

    def add_row_mult(self, vec, mult, target=None):
        """Adds `mult` times a (1, n) vector to each row."""
        return broadcast(k.ADD_MULTIPLE, k.ROW, self, vec, target, mult)

    def mult_by_row(self, vec, target=None, scale_targets=0):
        """Multiplies each row by a (1, n) vector, and adds scale_targets * target."""
        return broadcast(k.MULTIPLY, k.ROW, self, vec, target, 0, scale_targets)

    def div_by_row(self, vec, target=None):
        """Divides each row by a (1, n) vector."""
        return broadcast(k.DIVIDE, k.ROW, self, vec, target)

    def less_than(self, val, target=None):
        """Writes 1 where x < val, and 0 elsewhere."""
        return binary(k.LESS, self, val, target, 0, 0, AttributeError)

    def less_than_eq(self, val, target=None):
        """Writes 1 where x <= val, and 0 elsewhere."""
        return binary(k.LESS_OR_EQUAL, self, val, target, 0, 0, AttributeError)

    def greater_than(self, val, target=None):
        """Writes 1 where x > val, and 0 elsewhere."""
        return binary(k.GREATER, self, val, target, 0, 0, AttributeError)

    def greater_than_eq(self, val, target=None):
        """Writes 1 where x >= val, and 0 elsewhere."""
        return binary(k.GREATER_OR_EQUAL, self, val, target, 0, 0, AttributeError)

    def equals(self, val, target=None):
        """Writes 1 where x == val, and 0 elsewhere."""
        return binary(k.EQUAL, self, val, target, 0, 0, AttributeError)

    def minimum(self, val, target=None):
        """Computes the smaller of x and val. If one of them is NaN, it gives the other."""
        return binary(k.MINIMUM, self, val, target, 0, 0, AttributeError)

    def maximum(self, val, target=None):
        """Computes the larger of x and val. If one of them is NaN, it gives the other."""
        return binary(k.MAXIMUM, self, val, target, 0, 0, AttributeError)

    def upper_bound(self, val, target=None):
        """Clips x from above at val. A NaN in x stays."""
        return binary(k.UPPER_BOUND, self, val, target, 0, 0, AttributeError)

    def lower_bound(self, val, target=None):
        """Clips x from below at val. A NaN in x stays."""
        return binary(k.LOWER_BOUND, self, val, target, 0, 0, AttributeError)

    def reciprocal(self, target=None):
        """Computes 1 / x."""
        return unary(k.RECIPROCAL, self, target)

    def apply_sigmoid(self, target=None):
        """Computes 1 / (1 + exp(-x))."""
        return unary(k.SIGMOID, self, target)

    def apply_tanh(self, target=None):
        """Computes tanh(x)."""
        return unary(k.TANH, self, target)

    def apply_sin(self, target=None):
        """Computes sin(x)."""
        return unary(k.SINE, self, target)

    def apply_cos(self, target=None):
        """Computes cos(x)."""
        return unary(k.COSINE, self, target)

    def apply_soft_threshold(self, alpha, target=None):
        """Computes sign(x) * max(0, |x| - alpha)."""
        return binary(k.SOFT_THRESHOLD, self, alpha, target)

    def apply_relu_squash(self, target=None, lambdaa=2.0):
        """Computes 2 / (1 + exp(-lambdaa * x)) - 1."""
        return unary(k.SQUASH, self, target, lambdaa)

    def apply_logistic_deriv(self, val, target=None):
        """Multiplies x by val * (1 - val), where the matrix `val` holds a sigmoid's outputs."""
        return with_matrix(k.LOGISTIC_SLOPE, self, val, target)

    def apply_tanh_deriv(self, val, target=None):
        """Multiplies x by 1 - val^2, where the matrix `val` holds the outputs of tanh."""
        return with_matrix(k.TANH_SLOPE, self, val, target)

    def apply_rectified_linear_deriv(self, val, target=None):
        """Multiplies x by 1 where the matrix `val` is positive, and by 0 elsewhere."""
        return with_matrix(k.RELU_SLOPE, self, val, target)

    def apply_rectified_linear_smooth_deriv(self, val, target=None):
        """Multiplies x by 1 - exp(-val), where the matrix `val` holds the outputs of softplus."""
        return with_matrix(k.SOFTPLUS_SLOPE, self, val, target)

    def apply_sin_deriv(self, val, target=None):
        """Multiplies x by cos(val), for a matrix `val`."""
        return with_matrix(k.SINE_SLOPE, self, val, target)

    def apply_cos_deriv(self, val, target=None):
        """Multiplies x by -sin(val), for a matrix `val`."""
        return with_matrix(k.COSINE_SLOPE, self, val, target)

    def rms_prop(self, Storage gradient not None, factor):
        """Sets x = sqrt(factor * x^2 + (1 - factor) * gradient^2). Only their numbers of elements must match."""
        cdef bint fits = gradient.rows * gradient.columns == self.rows * self.columns
        cdef Storage alike = gradient.view(0, self.rows, self.columns) if fits else gradient
        if fits:
            alike._transposed = self._transposed
        return binary(k.ROOT_MEAN_SQUARE, self, alike, None, factor)

    def upper_bound_mod(self, val, target=None):
        """Clips to [-val, val]. If `val` is a matrix it clips only from above, as Toronto's fork does."""
        return binary(k.UPPER_BOUND if isinstance(val, Storage) else k.CLIP, self, val, target, 0, 0, AttributeError)

    def sign(self, target=None):
        """Returns -1, 0 or 1 for each element, in `target` or a new matrix."""
        return unary(k.SIGN, self, self.as_target(target, self.rows, self.columns))

    def dot(self, mat2, *arguments, **keywords):
        """Returns the matmul of x and `mat2`, in `target` or a new matrix.

        Call it as dot(mat2, target=None), or as the Toronto fork's dot(mat2, mult=1, target=None).
        """
        if isinstance(mat2, np.ndarray) and not (arguments or keywords):
            return self @ mat2
        return functions.dot(self, mat2, *arguments, **keywords)

    def add_dot(self, m1, m2, mult=1.0, beta=1.0):
        """Sets x = beta * x + mult * (m1 @ m2)."""
        return matmul(m1, m2, self, mult, beta)

    def subtract_dot(self, m1, m2, mult=1.0, beta=1.0):
        """Sets x = beta * x - mult * (m1 @ m2)."""
        return matmul(m1, m2, self, -<float>mult, beta)

    def sum(self, axis=None, target=None, mult=1.0, **options):
        """Returns `mult` times the sums: a new (1, n) row for axis 0, an (m, 1) column for axis 1, or else a float.

        The `options` are NumPy's, here and in the other reductions.
        """
        if axis is None and not options:
            return float(mult) * total(k.SUM, self)
        return along(k.SUM, self, axis, target, options, reductions.sum, mult)

    def sum_along_cols(self, target=None, mult=1.0):
        """Works like `sum` on axis 1."""
        return reduction(k.SUM, self, 1, target, mult)

    def add_sums(self, mat, axis, mult=1.0, beta=1.0):
        """Sets x = beta * x + mult * the sums of `mat` along an axis."""
        return reduction(k.SUM, mat, axis, self, mult, beta)

    def mean(self, axis=None, target=None, **options):
        """Returns the means, in the shapes that `sum` gives."""
        if options or (axis != 0 and axis != 1):
            return reductions.mean(self, axis, **{"out": target, **options})
        cdef Storage line = functions.mean(self, axis, target)
        line._is_vector |= target is None
        return line

    def sqsum(self, axis, target=None, mult=1.0):
        """Returns `mult` times the sums of squares along an axis, in `target` or a new matrix."""
        return reduction(k.SUM_OF_SQUARES, self, axis, target, mult)

    def add_sqsums(self, Storage mat not None, axis, mult=1.0, p=1.0):
        """Sets x = p * x + mult * the sums of squares of `mat` along an axis. Returns None."""
        if axis in (0, 1):
            expected = mat.rows if axis else 1, 1 if axis else mat.columns
            assert self.shape == expected, f"Expected shape {expected}, but got {self.shape}."
        reduction(k.SUM_OF_SQUARES, mat, axis, self, mult, p)

    def max(self, axis=None, target=None, **options):
        """Returns the maxima, in the shapes that `sum` gives.

        With just axis 0 or 1, NaN is skipped, here and in `min`, `argmax` and `argmin`.
        """
        return along(k.LARGEST, self, axis, target, options, reductions.max)

    def min(self, axis=None, target=None, **options):
        """Returns the minima, as `max` returns the maxima."""
        return along(k.SMALLEST, self, axis, target, options, reductions.min)

    def argmax(self, axis=None, target=None, **options):
        """Returns the index of the first maximum. An index that float32 cannot hold exactly is an error."""
        return along(k.LARGEST, self, axis, target, options, reductions.argmax, 1, True)

    def argmin(self, axis=None, target=None, **options):
        """Returns the index of the first minimum. An index that float32 cannot hold exactly is an error."""
        return along(k.SMALLEST, self, axis, target, options, reductions.argmin, 1, True)

    def euclid_norm(self):
        """Returns the L2 norm of all elements, as a float."""
        return math.sqrt(total(k.SUM_OF_SQUARES, self))

    def manhattan_norm(self):
        """Returns the L1 norm of all elements, as a float."""
        return total(k.SUM_OF_MAGNITUDES, self)

    def allfinite(self):
        """Returns whether no element is infinite or NaN."""
        return math.isfinite(total(k.SUM_OF_MAGNITUDES, self))

    apply_softmax = softmax.apply_softmax
    apply_softmax_row_major = softmax.apply_softmax_row_major
    apply_softmax_grad = softmax.apply_softmax_grad
    apply_softmax_grad_row_major = softmax.apply_softmax_grad_row_major
    get_softmax_cross_entropy = softmax.get_softmax_cross_entropy
    get_softmax_cross_entropy_row_major = softmax.get_softmax_cross_entropy_row_major
    get_softmax_correct = softmax.get_softmax_correct
    get_softmax_correct_row_major = softmax.get_softmax_correct_row_major
    choose_max = softmax.choose_max
    choose_max_and_accumulate = softmax.choose_max_and_accumulate
    select_columns = indexing.select_columns
    set_selected_columns = indexing.set_selected_columns
    swap_columns = indexing.swap_columns
    shuffle_columns = indexing.shuffle_columns
    expand = indexing.expand
    expand_and_add = indexing.expand_and_add
    accumulate_columns = indexing.accumulate_columns
    blockify = indexing.blockify
    generate_translations = patches.generate_translations
    add_diagonal = lines.add_diagonal
    mult_diagonal = lines.mult_diagonal
    norm_limit = lines.norm_limit
    normalize_backprop = lines.normalize_backprop
    cumsum = lines.cumsum
    sample_poisson = sampling.sample_poisson
    sample_vmf = sampling.sample_vmf
    apply_bessel_ratio_activation = capsules.apply_bessel_ratio_activation
    apply_bessel_ratio_activation_continued_fraction = capsules.apply_bessel_ratio_activation_continued_fraction
    apply_capsule_activation = capsules.apply_capsule_activation
    apply_capsule_derivative_of_activation = capsules.apply_capsule_derivative_of_activation
    __array__ = exchange.to_numpy
    __dlpack__ = exchange.to_dlpack
    __dlpack_device__ = exchange.dlpack_device


# An extension type would not get the slots of a second base class, so the members are assigned.
for name, member in vars(ArrayLike).items():
    if name not in vars(CUDAMatrix) and name != "__slots__":
        setattr(CUDAMatrix, name, member)
storage.matrix_class = CUDAMatrix
