"""Small elementwise ops in a row share one launch, which costs the host ten times what the rest of a call does.

They wait in the GPU's backlog until that is full, or until anything else is asked of the GPU.
"""

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport Batch, Elementwise, i64
from cudamat.runtime.memory cimport Backlog, Device
from cudamat.runtime.work cimport Grid, Work, tape_of

from cudamat.runtime.kernel import specialise

cdef enum:
    THREADS = 256
    LARGEST = 1 << 17  # elements. Above this, the GPU takes about as long as the launch

KERNEL = specialise("elementwise_batch")


cdef class Waiting(Backlog):
    """A lone op runs in its own kernel, `alone` on `grid`."""

    cdef Batch batch
    cdef Work together, alone
    cdef Grid grid
    cdef i64 largest

    cdef launch(self, size_t stream):
        self.batch.count, self.count = self.count, 0
        if self.batch.count == 1:
            self.alone.run(&self.batch.ops[0], self.grid, stream)
        else:
            self.together.run(&self.batch, Grid((self.largest + THREADS - 1) // THREADS, 1, THREADS, 0), stream)


cdef inline bint overlap(const float* first, i64 first_size, const float* second, i64 second_size) noexcept:
    return first < second + second_size and second < first + first_size


cdef bint crosses_threads(Elementwise* writer, Elementwise* other, int spread) noexcept:
    """Whether `other` uses an element that a different thread of `writer` writes."""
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


cdef bint hold_back(Device gpu, Work alone, Grid grid, int formula, int spread, Elementwise* op) except -1:
    """Whether the op has joined the backlog. Its memory must be such as no other library can see."""
    if op.size > LARGEST or tape_of(gpu) is not None:
        return False
    if gpu.backlog is None:
        gpu.backlog = Waiting()
    cdef Waiting waiting = <Waiting>gpu.backlog
    if waiting.count and waiting.together is None:
        waiting.together = gpu.function(KERNEL)  # other threads may run here, but not below
    cdef Batch* batch = &waiting.batch
    cdef int i
    for i in range(waiting.count):
        if crosses_threads(&batch.ops[i], op, spread) or crosses_threads(op, &batch.ops[i], batch.spreads[i]):
            gpu.flush()
            break
    i = waiting.count
    batch.ops[i], batch.formulas[i], batch.spreads[i] = op[0], formula, spread
    waiting.alone, waiting.grid, waiting.largest = alone, grid, max(waiting.largest if i else 0, op.size)
    waiting.count += 1
    if waiting.count == k.MOST_BATCHED:
        gpu.flush()
    return True
