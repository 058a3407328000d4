"""Ops on column-major float32 matrices. Sizes are run-time arguments, so a new shape costs no compile."""

from cudamat.cpu cimport loops
from cudamat.kernels.arguments cimport FORMULA_COUNT, REDUCER_COUNT, SPREAD_COUNT, Elementwise, Reduction, i64, u64
from cudamat.runtime.cublas cimport Cublas
from cudamat.runtime.function cimport Function
from cudamat.runtime.memory cimport Buffer, Device

from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.kernel import specialise

cdef enum:
    THREADS = 256
    WARP = 32
    PARTIAL_BYTES = 16
    THREADS_TO_FILL_A_GPU = 1 << 18
    TERMS_PER_THREAD = 32
    MOST_SHARES = 8192

# The constants of each kernel, and how many values each takes.
CONSTANTS = {
    "elementwise": {"FORMULA": FORMULA_COUNT, "SPREAD": SPREAD_COUNT},
    "reduce": {"REDUCER": REDUCER_COUNT, "VARIANT": 3},
    "random_fill": {"NORMAL": 2},
    "copy_block": {"TRANSPOSE": 2},
}


def kernel(name, *values):
    return specialise(name, **dict(zip(CONSTANTS[name], values)))


cdef Function function(Device device, str name, int first, int second=0):
    key = name, first, second
    found = device.matrix_kernels.get(key)
    if found is None:
        found = device.matrix_kernels[key] = device.function(kernel(name, first, second))
    return found


cdef inline i64 ceil_div(i64 numerator, i64 denominator) noexcept:
    return (numerator + denominator - 1) // denominator


cdef elementwise(Device device, int formula, int spread, Elementwise op):
    cdef void* arguments = &op
    if not op.size:
        return
    if not device.is_gpu:
        return loops.elementwise(formula, spread, op)
    function(device, "elementwise", formula, spread).launch(
        ceil_div(op.size, 4 * THREADS), 1, THREADS, 0, &arguments
    )


cdef reduce(Device device, int reducer, Reduction op):
    """Either `op.along` or `op.across` is 1."""
    if not op.count:
        return
    if not device.is_gpu:
        return loops.reduce(reducer, op)
    cdef bint by_warps = op.along == 1 and op.length >= WARP // 2
    cdef i64 team = WARP if by_warps else 1
    cdef i64 shares = min(
        THREADS_TO_FILL_A_GPU // (op.count * team), op.length // (team * TERMS_PER_THREAD), MOST_SHARES
    )
    cdef Buffer parts = device.empty((shares * op.count * PARTIAL_BYTES,), UINT8) if shares > 1 else None
    cdef void* address = parts.pointer() if shares > 1 else NULL
    cdef void* arguments[3]
    shares = max(shares, 1)
    arguments[:] = [<void*>&op, <void*>&address, <void*>&shares]
    function(device, "reduce", reducer, by_warps).launch(
        ceil_div(op.count * team, THREADS), shares, THREADS, 0, arguments
    )
    if shares > 1:
        function(device, "reduce", reducer, 2).launch(ceil_div(op.count * WARP, THREADS), 1, THREADS, 0, arguments)


cdef random_fill(Device device, bint normal, float* out, i64 size):
    """The device's next draw: the same numbers on either back end, but for rounding."""
    cdef u64 seed = device.random_seed, draw = device.random_draws
    cdef void* arguments[4]
    device.random_draws += 1
    if not device.is_gpu:
        return loops.random_fill(normal, out, size, seed, draw)
    arguments[:] = [<void*>&out, <void*>&size, <void*>&seed, <void*>&draw]
    if size:
        function(device, "random_fill", normal).launch(ceil_div(size, 4 * THREADS), 1, THREADS, 0, arguments)


cdef copy_block(Device device, const float* source, i64 source_pitch, float* to, i64 to_pitch, i64 rows, i64 columns,
                bint transpose):
    """`rows` and `columns` are the source's. A pitch is the distance between columns."""
    cdef void* arguments[6]
    if not device.is_gpu:
        return loops.copy_block(source, source_pitch, to, to_pitch, rows, columns, transpose)
    arguments[:] = [<void*>&source, <void*>&source_pitch, <void*>&to, <void*>&to_pitch, <void*>&rows, <void*>&columns]
    if rows and columns:
        function(device, "copy_block", transpose).launch(
            ceil_div(rows, 32) * ceil_div(columns, 32), 1, THREADS, 0, arguments
        )


cdef gemm(Device device, bint transpose_a, bint transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a,
          const float* b, float beta, float* c):
    """c (m x n) = alpha * a * b + beta * c, in true float32."""
    cdef i64 lda = max(k if transpose_a else m, 1), ldb = max(n if transpose_b else k, 1)
    if not m or not n:
        return
    if not device.is_gpu:
        return loops.gemm(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c)
    if "cublas" not in device.matrix_kernels:
        device.matrix_kernels["cublas"] = Cublas(device.context)
    (<Cublas>device.matrix_kernels["cublas"]).gemm(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c)
