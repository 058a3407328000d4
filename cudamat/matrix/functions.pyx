"""Implements the functions of the cudamat API, and the checked operations that `CUDAMatrix`'s methods share."""

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport Coefficients, Elementwise, Gemm, Random, Reduction, i64
from cudamat.matrix.storage cimport Storage, Transposition, matrix_on, prepare
from cudamat.ops cimport matrices
from cudamat.runtime.memory cimport Buffer

from numbers import Real

import numpy as np

from cudamat.matrix import errors, float_indices
from cudamat.runtime.dtypes import FLOAT64, INT64
from cudamat.runtime.work import refuse_while_recording

cdef i64 MAX_EXACT_INDEX = float_indices.MAX_EXACT

# The formulas of NumPy's ufuncs, by name. The last two have their operands in the other order.
FORMULAS = {
    "add": k.ADD, "subtract": k.SUBTRACT, "multiply": k.MULTIPLY, "divide": k.DIVIDE, "power": k.POWER,
    "floor_divide": k.FLOOR_DIVIDE, "remainder": k.REMAINDER, "hypot": k.HYPOT, "arctan2": k.ARC_TANGENT,
    "less": k.LESS, "less_equal": k.LESS_OR_EQUAL, "greater": k.GREATER, "greater_equal": k.GREATER_OR_EQUAL,
    "equal": k.EQUAL, "not_equal": k.NOT_EQUAL, "minimum": k.MINIMUM_OR_NAN, "maximum": k.MAXIMUM_OR_NAN,
    "fmin": k.MINIMUM, "fmax": k.MAXIMUM, "sign": k.SIGN_OR_NAN, "reciprocal": k.RECIPROCAL, "absolute": k.ABSOLUTE,
    "fabs": k.ABSOLUTE, "ceil": k.ROUND_UP, "floor": k.ROUND_DOWN, "rint": k.ROUND, "trunc": k.TRUNCATE,
    "sqrt": k.SQUARE_ROOT, "exp": k.EXP, "expm1": k.EXP_MINUS_1, "log": k.LOG, "log1p": k.LOG_1_PLUS, "log2": k.LOG_2,
    "log10": k.LOG_10, "sin": k.SINE, "cos": k.COSINE, "tan": k.TAN, "arcsin": k.ARC_SINE, "arccos": k.ARC_COSINE,
    "sinh": k.SINH, "cosh": k.COSH, "tanh": k.TANH, "assign": k.ASSIGN, "if_true": k.IF_TRUE, "if_false": k.IF_FALSE,
    "subtract_from": k.SUBTRACT_FROM, "divide_into": k.DIVIDE_INTO,
}


cdef bint is_real(value) except -1:
    return isinstance(value, (float, int)) or isinstance(value, (Real, np.bool_))


cdef Storage apply(int formula, int spread, Storage x, Storage v, float scalar, target, Coefficients by, float keep):
    """Runs an elementwise op. An operand may be the target itself; one that only overlaps it is copied first."""
    cdef Storage out = x if target is None else x.as_target(target, x.rows, x.columns)
    if x._transposed != out._transposed and (formula == k.SIGN or (v is None and k.LESS <= formula <= k.CLIP)):
        raise errors.generate_exception(errors.TRANSPOSEDNESS)
    if x.data() != out.data():
        x = x.copy_if_overlapping(out)
    if v is not None and (spread != k.MATRIX or v.data() != out.data()):
        v = v.copy_if_overlapping(out)
    if formula == k.POWER and spread == k.SCALAR:  # As in NumPy, these two powers are rounded correctly.
        if scalar == 2:
            formula, spread, v = k.MULTIPLY, k.MATRIX, x
        elif scalar == 0.5:
            formula = k.SQUARE_ROOT
    held = prepare(x, out, v)
    cdef Elementwise op = Elementwise(
        x.data(), NULL, out.data(), x.rows, x.rows * x.columns, scalar, keep, by, Random(NULL, 0, 0)
    )
    if v is not None:
        op.v = v.data()
    cdef bint is_lent = x._buffer.memory.is_lent or out._buffer.memory.is_lent
    matrices.elementwise(x.device, formula, spread, op, not (is_lent or (v is not None and v._buffer.memory.is_lent)))
    (<Buffer>held[1]).write_back()
    return out


cdef Storage unary(int formula, Storage x, target, float scalar=0):
    return apply(formula, k.SCALAR, x, None, scalar, target, Coefficients(0, 0, 0), 0)


cdef Storage binary(int formula, Storage x, val, target, float a=0, float keep=0, error_type=ValueError):
    """Applies a formula to x and `val`, a matrix or a number. Anything else raises `error_type`, as upstream does."""
    if isinstance(val, Storage):
        x.expect(val, x.rows, x.columns)
        if formula != k.ASSIGN and x._transposed != (<Storage>val)._transposed:
            raise errors.generate_exception(errors.TRANSPOSEDNESS)
        return apply(formula, k.MATRIX, x, val, 0, target, Coefficients(a, 0, 0), keep)
    if not is_real(val):
        raise error_type(f"Value must be a CUDAMatrix or a real number, not {type(val).__name__}.")
    return apply(formula, k.SCALAR, x, None, val, target, Coefficients(a, 0, 0), keep)


cdef Storage broadcast(int formula, int spread, Storage x, Storage vec, target, float a=0, float keep=0):
    x.refuse_transposed()
    x.expect(vec, x.rows if spread == k.COLUMN else 1, 1 if spread == k.COLUMN else x.columns)
    return apply(formula, spread, x, vec, 0, target, Coefficients(a, 0, 0), keep)


cdef Storage with_matrix(int formula, Storage x, val, target):
    if not isinstance(val, Storage):
        raise ValueError(f"Value must be a CUDAMatrix, not {type(val).__name__}.")
    return binary(formula, x, val, target)


cdef Storage with_random(int formula, int spread, Storage x, target, float a=0, float b=0, float c=0):
    """Applies a formula to x and random draws. Returns x even when it writes to a target, as Toronto's fork does."""
    apply(formula, spread, x, None, 0, target, Coefficients(a, b, c), 0)
    return x


cdef Storage stored(mat):
    """Returns the matrix behind a matrix or its `T`."""
    matrix = (<Transposition>mat).T if isinstance(mat, Transposition) else mat
    if not isinstance(matrix, Storage):
        raise TypeError(f"Expected a CUDAMatrix, but got {type(matrix).__name__}.")
    return matrix


cdef bint is_transposed(mat) noexcept:
    return isinstance(mat, Transposition) or (<Storage>mat)._transposed


cdef Reduction along_axis(int reducer, mat, axis, int outcome) except *:
    """Describes a reduction of the columns or rows, except for its operands."""
    cdef Storage x = stored(mat)
    if axis != 0 and axis != 1:
        raise ValueError(f"The axis must be 0 or 1, not {axis!r}.")
    if reducer != k.SUM:
        x.refuse_transposed()
    if (axis == 0) != is_transposed(mat):
        return Reduction(NULL, NULL, NULL, x.columns, x.rows, x.rows, 1, 1, 0, outcome, 1, 1, 0, NULL)
    return Reduction(NULL, NULL, NULL, x.rows, x.columns, 1, x.rows, 1, 0, outcome, 1, 1, 0, NULL)


cdef Storage reduction(int reducer, mat, axis, target, float scale=1, float keep=0, bint wants_index=False):
    cdef Reduction op = along_axis(reducer, mat, axis, k.FLOAT_INDEX if wants_index else k.FLOAT_VALUE)
    cdef Storage x = stored(mat)
    cdef Storage out = x.as_target(target, 1 if axis == 0 else op.count, op.count if axis == 0 else 1)
    if wants_index and op.length - 1 > MAX_EXACT_INDEX:
        float_indices.check_found(exact(reducer, along_axis(reducer, x, axis, k.EXACT), x))
    x = x.copy_if_overlapping(out)
    op.x, op.out, op.scale, op.keep = x.data(), out.data(), scale, keep
    held = prepare(x, out, None)
    matrices.reduce(x.device, reducer, op)
    (<Buffer>held[1]).write_back()
    return out


cdef Buffer exact(int reducer, Reduction op, Storage x, Storage y=None):
    """Returns sums as float64, or the indices of extremes as int64."""
    cdef Buffer out = x.device.empty((op.count,), FLOAT64 if reducer < k.LARGEST else INT64)
    reduce_into(out.pointer(), reducer, op, x, y)
    return out


cdef reduce_into(void* out, int reducer, Reduction op, Storage x, Storage y):
    op.x, op.out = x.data(), out
    if y is not None:
        op.y = y.data()
    held = prepare(x, y, None)
    matrices.reduce(x.device, reducer, op)


def apply_formula(str name, Storage x not None, val, Storage out not None):
    """Writes a formula of x and `val`, which is a number, or a matrix, a column or a row that fits x."""
    if not isinstance(val, Storage) or val.shape == x.shape:
        return binary(FORMULAS[name], x, val, out)
    return broadcast(FORMULAS[name], k.COLUMN if val.shape == (x.rows, 1) else k.ROW, x, val, out)


def extremes(Storage mat not None, axis, bint is_largest, bint wants_index):
    """Reduces an axis as NumPy does, so that NaN is an extreme. Without an axis, it returns the flat index."""
    cdef int reducer = k.LARGEST_OR_NAN if is_largest else k.SMALLEST_OR_NAN
    if axis is not None:
        return reduction(reducer, mat, axis, None, 1, 0, wants_index)
    return of_all(reducer, mat, None)


def float64_sqsums(Storage mat not None, axis):
    """Returns the sums of squares along an axis in a float64 buffer, where they neither overflow nor underflow."""
    return exact(k.SUM_OF_SQUARES, along_axis(k.SUM_OF_SQUARES, mat, axis, k.EXACT), mat)


def int64_argmax(Storage mat not None, axis):
    """Returns the indices of the maxima along an axis in an int64 buffer, where they are never rounded."""
    return exact(k.LARGEST, along_axis(k.LARGEST, mat, axis, k.EXACT), mat)


cdef of_all(int reducer, Storage x, Storage y):
    """Returns what `exact` gives for all elements together, as a Python number."""
    refuse_while_recording(x.device, "read a matrix, or a number computed from one,")
    cdef Reduction op = Reduction(NULL, NULL, NULL, 1, x.rows * x.columns, 0, 1, 1, 0, k.EXACT, 1, 1, 0, NULL)
    if x.device.is_gpu:
        return exact(reducer, op, x, y).download().item()
    cdef double value
    cdef i64 index
    reduce_into(<void*>&value if reducer < k.LARGEST else <void*>&index, reducer, op, x, y)
    return <object>value if reducer < k.LARGEST else <object>index


cdef double total(int reducer, Storage x, Storage y=None) except? -1:
    return of_all(reducer, x, y)


cdef Storage matmul(m1, m2, target, float alpha, float beta):
    cdef Storage a = stored(m1), b = stored(m2)
    cdef bint flip_a = is_transposed(m1), flip_b = is_transposed(m2)
    cdef i64 m = a.columns if flip_a else a.rows, depth = a.rows if flip_a else a.columns
    cdef i64 n = b.rows if flip_b else b.columns
    a.expect(b, n if flip_b else depth, depth if flip_b else n)
    cdef Storage out = a.as_target(target, m, n)
    a, b = a.copy_if_overlapping(out), b.copy_if_overlapping(out)
    # Other threads run during a GEMM.
    cdef Storage c = out if out._buffer.memory.origin is None else matrix_on(out._buffer.unshared(), (m, n))
    held = prepare(a, b, c)
    matrices.gemm(a.device, Gemm(
        a.data(), b.data(), c.data(), m, n, depth, a.rows, b.rows, m, 1, 0, 0, 0, alpha,
        0 if target is None else beta, flip_a, flip_b, False
    ))
    (<Buffer>held[2]).write_back()
    return out


cdef either(str name, value, str alias, other, default):
    """Returns an argument that upstream cudamat and Toronto's fork name differently."""
    if value is not None and other is not None:
        raise TypeError(f"'{name}' and '{alias}' are the same argument; give only one.")
    return value if value is not None else other if other is not None else default


def dot(m1, m2, *arguments, **keywords):
    """Returns beta * target + alpha * (m1 @ m2), in `target` or a new matrix.

    Call it as dot(m1, m2, target=None, beta=0, alpha=1), or as the Toronto fork's dot(m1, m2, mult=1, target=None,
    scale_targets=0). Giving both names of one argument is a `TypeError`.
    """
    is_toronto = arguments and is_real(arguments[0])
    return (toronto_dot if is_toronto else upstream_dot)(m1, m2, *arguments, **keywords)


def upstream_dot(m1, m2, target=None, beta=None, alpha=None, *, mult=None, scale_targets=None):
    return matmul(
        m1, m2, target, either("alpha", alpha, "mult", mult, 1), either("beta", beta, "scale_targets", scale_targets, 0)
    )


def toronto_dot(m1, m2, mult, target=None, scale_targets=None, *, alpha=None, beta=None):
    return upstream_dot(m1, m2, target, beta, alpha, mult=mult, scale_targets=scale_targets)


def vdot(m1, m2):
    """Returns the sum of the elementwise products of two matrices with equally many elements."""
    cdef Storage x = stored(m1), y = stored(m2)
    if is_transposed(m1) != is_transposed(m2):
        raise errors.generate_exception(errors.TRANSPOSEDNESS)
    if x.rows * x.columns == y.rows * y.columns:
        x.expect(y, y.rows, y.columns)
    else:
        x.expect(y, x.rows, x.columns)
    return total(k.SUM_OF_PRODUCTS, x, y)


def sum(mat, axis, target=None, mult=1.0):
    """Returns `mult` times the sums of the columns (axis 0) or of the rows (axis 1)."""
    return reduction(k.SUM, mat, axis, target, mult)


def mean(mat, axis, target=None):
    """Returns the means of the columns (axis 0) or of the rows (axis 1)."""
    cdef Storage x = stored(mat)
    length = x.rows if (axis == 0) != is_transposed(mat) else x.columns
    return reduction(k.SUM, mat, axis, target, 1.0 / length if length else float("nan"))


def log(Storage mat not None, *arguments, **keywords):
    """Computes ln(mat + tiny).

    Call it as log(mat, target=None), or as the Toronto fork's log(mat, tiny=0, target=None).
    """
    return (toronto_log if arguments and is_real(arguments[0]) else upstream_log)(mat, *arguments, **keywords)


def upstream_log(mat, target=None, *, tiny=0.0):
    return unary(k.LOG, mat, target, tiny)


def toronto_log(mat, tiny, target=None):
    return unary(k.LOG, mat, target, tiny)


def log_1_plus_exp(Storage mat not None, target=None, exact=False):
    """Computes softplus. It never overflows, and is always exact."""
    return unary(k.SOFTPLUS, mat, target)


def pow(Storage mat not None, p, target=None):
    """Raises each element to `p`, which is a number or a matrix."""
    return binary(k.POWER, mat, p, target)


def abs(Storage mat not None, target=None):
    """Computes each element's absolute value."""
    return unary(k.ABSOLUTE, mat, target)


def ceil(Storage mat not None, target=None):
    """Rounds each element up."""
    return unary(k.ROUND_UP, mat, target)


def floor(Storage mat not None, target=None):
    """Rounds each element down."""
    return unary(k.ROUND_DOWN, mat, target)


def sqrt(Storage mat not None, target=None):
    """Computes each element's square root."""
    return unary(k.SQUARE_ROOT, mat, target)


def exp(Storage mat not None, target=None):
    """Computes exp(mat)."""
    return unary(k.EXP, mat, target)


def sigmoid(Storage mat not None, target=None):
    """Computes 1 / (1 + exp(-mat))."""
    return unary(k.SIGMOID, mat, target)


def tanh(Storage mat not None, target=None):
    """Computes tanh(mat)."""
    return unary(k.TANH, mat, target)


def sin(Storage mat not None, target=None):
    """Computes sin(mat)."""
    return unary(k.SINE, mat, target)


def cos(Storage mat not None, target=None):
    """Computes cos(mat)."""
    return unary(k.COSINE, mat, target)


def gamma(Storage mat not None, target=None):
    """Computes the gamma function."""
    return unary(k.GAMMA, mat, target)


def lgamma(Storage mat not None, target=None):
    """Computes the logarithm of the gamma function's absolute value."""
    return unary(k.LOG_GAMMA, mat, target)


def soft_threshold(Storage mat not None, alpha, target=None):
    """Computes sign(mat) * max(0, |mat| - alpha)."""
    return binary(k.SOFT_THRESHOLD, mat, alpha, target)


def cross_entropy(Storage mat not None, p, target=None, tiny=1e-10):
    """Computes -mat * ln(p + tiny)."""
    return binary(k.CROSS_ENTROPY, mat, p, target, tiny)


def cross_entropy_bernoulli(Storage mat not None, p, target=None, tiny=1e-10):
    """Computes -mat * ln(p + tiny) - (1 - mat) * ln(1 - p + tiny)."""
    return binary(k.BERNOULLI_CROSS_ENTROPY, mat, p, target, tiny)


def correct_preds(Storage mat not None, p, target=None, cutoff=0.5):
    """Computes mat where p >= cutoff, and 1 - mat elsewhere."""
    return binary(k.CORRECT, mat, p, target, cutoff)
