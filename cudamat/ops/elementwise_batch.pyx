"""Batches consecutive small elementwise ops into one launch, which costs the host ten times the rest of a call.

The ops wait in the GPU's backlog until it is full, or until anything else is asked of the GPU.
"""

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport Batch, Elementwise, i64
from cudamat.runtime.memory cimport Backlog, Device
from cudamat.runtime.work cimport Grid, Work, tape_of

from cudamat.runtime.kernel import specialize

cdef enum:
    THREADS = 256
    MAX_ELEMENTS = 1 << 17  # Above this many elements, the GPU takes about as long as the launch.

KERNEL = specialize("elementwise_batch")


cdef class PendingOps(Backlog):
    """Holds the deferred ops. A single op runs in its own kernel, `single`, on `grid`."""

    cdef Batch batch
    cdef Work batched, single
    cdef Grid grid
    cdef i64 largest

    cdef launch(self, size_t stream):
        self.batch.count, self.count = self.count, 0
        if self.batch.count == 1:
            self.single.run(&self.batch.ops[0], self.grid, stream)
        else:
            self.batched.run(&self.batch, Grid((self.largest + THREADS - 1) // THREADS, 1, THREADS, 0), stream)


cdef inline bint overlap(const float* first, i64 first_size, const float* second, i64 second_size) noexcept:
    return first < second + second_size and second < first + first_size


cdef bint crosses_threads(Elementwise* writer, Elementwise* other, int spread) noexcept:
    """Returns whether `other` uses an element that a different thread of `writer` writes."""
    cdef const float* out = writer.out
    if other.x != out and overlap(out, writer.size, other.x, other.size):
        return True
    if other.out != out and overlap(out, writer.size, other.out, other.size):
        return True
    if spread == k.MATRIX:
        return other.v != out and overlap(out, writer.size, other.v, other.size)
    if spread == k.COLUMN or spread == k.ROW:
        return overlap(out, writer.size, other.v, other.rows if spread == k.COLUMN else other.size // other.rows)
    return False


cdef bint try_defer(Device gpu, Work single, Grid grid, int formula, int spread, Elementwise* op) except -1:
    """Tries to defer the op, and returns whether it did. No other library may have access to the op's memory."""
    if op.size > MAX_ELEMENTS or tape_of(gpu) is not None:
        return False
    if gpu.backlog is None:
        gpu.backlog = PendingOps()
    cdef PendingOps pending = <PendingOps>gpu.backlog
    if pending.count and pending.batched is None:
        pending.batched = gpu.function(KERNEL)  # Other threads may run here, but not below.
    cdef Batch* batch = &pending.batch
    cdef int i
    for i in range(pending.count):
        if crosses_threads(&batch.ops[i], op, spread) or crosses_threads(op, &batch.ops[i], batch.spreads[i]):
            gpu.flush()
            break
    i = pending.count
    batch.ops[i], batch.formulas[i], batch.spreads[i] = op[0], formula, spread
    pending.single, pending.grid, pending.largest = single, grid, max(pending.largest if i else 0, op.size)
    pending.count += 1
    if pending.count == k.MAX_BATCHED:
        gpu.flush()
    return True
