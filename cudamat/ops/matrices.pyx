"""Implements ops on column-major float32 matrices. Sizes are run-time arguments, so a new shape needs no compile."""

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport Block, Elementwise, Gemm, Random, Reduction, i64, u64
from cudamat.ops.elementwise_batch cimport defer, grid_of_one
from cudamat.runtime.memory cimport Buffer, Device
from cudamat.runtime.work cimport Grid, Tape, Work, submit, tape_of

from collections import namedtuple

from cudamat.cpu import loops
from cudamat.runtime.cublas import Cublas
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.errors import ShapeError
from cudamat.runtime.kernel import specialize

cdef enum:
    THREADS = 256
    WARP = 32
    PARTIAL_BYTES = 16
    THREADS_TO_FILL_A_GPU = 1 << 18
    ENOUGH_BLOCKS = 8192  # With this many waves, the last partial one does not matter.
    TERMS_IN_FLIGHT = 8
    MIN_TERMS_PER_SPLIT = 32
    TILE_SIDE = 64
    MIN_TILED_SIDE = 12
    SECTOR = 8  # Floats in a memory sector.

cdef enum:  # The variants of copy_block.cu.
    FLAT, TILED, SKEWED

cdef enum:  # The variants of reduce.cu.
    STRIDED, CONTIGUOUS, PARTIALS

cdef enum Kind:
    ELEMENTWISE, REDUCE, COPY_BLOCK, GEMM

# The constants of each kernel, and how many values each takes, in the order of Kind.
CONSTANTS = {
    "elementwise": {"FORMULA": k.FORMULA_COUNT, "SPREAD": k.SPREAD_COUNT},
    "reduce": {"REDUCER": k.REDUCER_COUNT, "WAY": 3},
    "copy_block": {"WAY": 3},
}

# A matrix inside a buffer: its start, the stride between its columns, and the stride to the batch's next matrix.
Submatrix = namedtuple("Submatrix", "buffer start pitch step transposed", defaults=(0, False))

cdef bint is_seeded = False, tf32_allowed = False
cdef u64 seed = 0, draws = 0


def kernel(name, *values):
    return specialize(name, **dict(zip(CONSTANTS[name], values)))


cdef Work work(Device device, Kind kind, int first=0, int second=0):
    key = kind << 16 | first << 8 | second
    found = device.matrix_kernels.get(key)
    if found is not None:
        return found
    if device.is_gpu:
        found = Cublas(device) if kind == GEMM else device.function(kernel(list(CONSTANTS)[kind], first, second))
    elif kind == ELEMENTWISE:
        found = loops.ElementwiseLoop(first, second)
    elif kind == REDUCE:
        found = loops.ReductionLoop(first)
    else:
        found = loops.BlockLoop() if kind == COPY_BLOCK else loops.GemmLoop()
    return device.matrix_kernels.setdefault(key, found)


def start_random_stream(u64 new_seed):
    """Seeds the one stream that serves all devices. It gives the same numbers on both back ends, up to rounding."""
    global is_seeded, seed, draws
    is_seeded, seed, draws = True, new_seed, 0


def take_draws(u64 count):
    """Reserves `count` draws. Returns the seed, and the index of the first draw."""
    global draws
    draws += count
    return seed, draws - count


cdef Random next_draw(Device device) except *:
    global draws
    cdef Tape tape = tape_of(device)
    if not is_seeded:
        raise AttributeError("Call CUDAMatrix.init_random(seed) before drawing random numbers.")
    if tape is None:
        draws += 1
        return Random(NULL, seed, draws - 1)
    tape.draws += 1
    return Random(<u64*>tape.random_state.pointer(), 0, tape.draws - 1)


def allow_tf32(bint enabled):
    """Sets whether GEMMs may use TF32. Returns the previous setting."""
    global tf32_allowed
    before, tf32_allowed = tf32_allowed, enabled
    return before


cdef elementwise(Device device, int formula, int spread, Elementwise op, bint is_private):
    """Submits an elementwise op. `is_private` says that no other library has access to the operands."""
    if spread == k.UNIFORM or spread == k.NORMAL:
        op.random = next_draw(device)
    if not op.size:
        return
    cdef Work single = work(device, ELEMENTWISE, formula, spread)
    if device.is_gpu and is_private:
        defer(device, single, formula, spread, &op)
    else:
        submit(device, single, &op, sizeof(op), grid_of_one(&op))


cdef copy(Device device, const float* source, float* to, i64 size):
    cdef Elementwise op = Elementwise(source, source, to, size, size, 0, 0, k.Coefficients(0, 0, 0), Random(NULL, 0, 0))
    elementwise(device, k.ASSIGN, k.MATRIX, op, False)


cpdef Buffer copy_if_overlapping(Buffer buffer, outputs):
    """Returns a float buffer itself, or a copy if writing one of `outputs` might change it."""
    cdef Buffer output
    buffer.refresh()
    for output in outputs:
        if overlap(buffer, output) or buffer.memory.origin is not None or output.memory.origin is not None:
            return duplicate(buffer)
    return buffer


cdef bint overlap(Buffer first, Buffer second) except -1:
    cdef size_t one = <size_t>first.pointer(), other = <size_t>second.pointer()
    return one < other + second.nbytes and other < one + first.nbytes


cdef Buffer duplicate(Buffer buffer):
    cdef Buffer result = buffer.device.empty(buffer.shape, buffer.dtype)
    copy(buffer.device, <float*>buffer.pointer(), <float*>result.pointer(), buffer.length)
    return result


cdef int threads_per_result(i64 count, i64 length, bint is_contiguous) noexcept:
    """Returns how many threads compute one result: enough to fill the GPU, and for each warp to read whole lines."""
    cdef int team = 1
    while team < THREADS and length > team * TERMS_IN_FLIGHT:
        if is_contiguous:
            if count * team >= THREADS_TO_FILL_A_GPU and team >= SECTOR and length <= 2 * team * min(team, WARP):
                break
        elif count * team >= THREADS_TO_FILL_A_GPU or THREADS // (2 * team) < min(count, WARP):
            break
        team *= 2
    return team


cdef reduce(Device device, int reducer, Reduction op):
    """Submits a reduction. Either `op.along` or `op.across` must be 1."""
    cdef Buffer partials
    if not op.count:
        return
    op.team = threads_per_result(op.count, op.length, op.along == 1)
    cdef i64 blocks = ceil_div(op.count * op.team, THREADS)
    cdef i64 worthwhile = op.length // max(op.team * MIN_TERMS_PER_SPLIT, THREADS)
    op.splits = max(min(ENOUGH_BLOCKS // blocks, worthwhile), 1) if device.is_gpu else 1
    op.chunk = ceil_div(ceil_div(op.length, op.splits), THREADS) * THREADS
    if op.splits > 1:
        partials = device.empty((op.splits * op.count * PARTIAL_BYTES,), UINT8)
        op.partials = partials.pointer()
    submit(device, work(device, REDUCE, reducer, CONTIGUOUS if op.along == 1 else STRIDED), &op, sizeof(op),
           Grid(blocks, op.splits, THREADS, 0))
    if op.splits > 1:
        op.team = threads_per_result(op.count, op.splits, True)
        submit(device, work(device, REDUCE, reducer, PARTIALS), &op, sizeof(op),
               Grid(ceil_div(op.count * op.team, THREADS), 1, THREADS, 0))


cdef copy_block(Device device, Block op):
    cdef int variant = FLAT
    cdef i64 blocks = ceil_div(op.rows * op.columns, 4 * THREADS)
    if op.transpose and min(op.rows, op.columns) >= MIN_TILED_SIDE:
        starts_mid_sector = (op.to_pitch | <size_t>op.to // sizeof(float)) % SECTOR
        variant = SKEWED if starts_mid_sector and op.columns > 4 * TILE_SIDE else TILED
        blocks = ceil_div(op.rows, TILE_SIDE) * ceil_div(op.columns + (SECTOR - 1) * (variant == SKEWED), TILE_SIDE)
    if blocks:
        submit(device, work(device, COPY_BLOCK, variant), &op, sizeof(op), Grid(blocks, 1, THREADS, 0))


cdef gemm(Device device, Gemm op):
    op.tf32, op.a_pitch, op.b_pitch = tf32_allowed, max(op.a_pitch, 1), max(op.b_pitch, 1)
    if not device.is_gpu and max(op.m, op.n, op.k, op.a_pitch, op.b_pitch, op.c_pitch) >> 31:
        raise ValueError("On the CPU, each side of a matmul's matrices must be under 2^31.")
    if op.m and op.n and op.count:
        submit(device, work(device, GEMM), &op, sizeof(op), Grid(0, 0, 0, 0))


def batched_gemm(a, b, c, sizes, float alpha, float beta, i64 count=1):
    """Computes c = alpha * a * b + beta * c for a batch of `count` GEMMs of (m, n, k) `sizes` on `Submatrix` operands.
    """
    m, n, depth = sizes
    if count and m and n and depth:
        if c.buffer.memory.origin is not None:
            c = c._replace(buffer=c.buffer.unshared())  # Other threads run during a GEMM.
        for part in (a, b, c):
            part.buffer.refresh()
        gemm(c.buffer.device, Gemm(
            start_of(a, m, depth, count), start_of(b, depth, n, count), start_of(c, m, n, count), m, n, depth, a.pitch,
            b.pitch, c.pitch, count, a.step, b.step, c.step, alpha, beta, a.transposed, b.transposed, False
        ))
        c.buffer.write_back()


cdef float* start_of(part, rows, columns, count) except NULL:
    rows, columns = (columns, rows) if part.transposed else (rows, columns)
    if part.start + (count - 1) * part.step + (columns - 1) * part.pitch + rows > part.buffer.length:
        raise ShapeError(f"{count} matrices of {rows}x{columns} do not fit {part}.")
    return <float*>(<Buffer>part.buffer).pointer() + <i64>part.start
