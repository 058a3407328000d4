"""Defers elementwise ops, so that consecutive ones share a launch.

Small ops form a batch, because a launch costs the host ten times the rest of a call. Large ops of one size form a
chain, which makes one pass over memory. Both wait in a backlog until it is full, or until anything else is asked of
the GPU.
"""

cimport cython

from cudamat.kernels cimport arguments as k
from cudamat.kernels.arguments cimport Batch, Chain, Elementwise, Route, i64
from cudamat.runtime.memory cimport Backlog, Device
from cudamat.runtime.work cimport Grid, Tape, Work, queue, tape_of

from cudamat.runtime.kernel import specialize

cdef enum:
    THREADS = 256
    WARP = 32
    MAX_SMALL_SIZE = 1 << 17  # Above this many elements, the GPU takes about as long as the launch.

KERNELS = specialize("elementwise_batch"), *(specialize("elementwise_chain", HAS_RARE=rare) for rare in (False, True))


@cython.no_gc_clear
cdef class PendingOps(Backlog):
    """Holds the deferred ops of a GPU or of a tape. The batch runs before the chain.

    Nothing here lets another thread run, so every thread finds an op either pending or launched.
    """

    cdef Device gpu
    cdef Tape tape
    cdef Batch batch
    cdef Chain chain
    cdef list kernels  # Those of KERNELS that are loaded.
    cdef Work small, large  # An op that stays alone runs in its own kernel.
    cdef bint has_rare

    def __init__(self, Device gpu, Tape tape):
        self.gpu, self.tape, self.kernels = gpu, tape, [None] * len(KERNELS)

    cdef launch(self):
        try:
            if self.batch.count:
                self.launch_batch()
            if self.chain.batch.count:
                self.launch_chain()
        finally:
            self.count = self.batch.count = self.chain.batch.count = self.has_rare = 0

    cdef launch_batch(self):
        cdef i64 largest = 0
        cdef int i
        if self.batch.count == 1:
            return self.launch_alone(self.small, self.batch.ops)
        for i in range(self.batch.count):
            largest = max(largest, self.batch.ops[i].size)
        cdef Grid grid = Grid((largest + THREADS - 1) // THREADS, 1, THREADS, 0)
        queue(self.gpu, self.tape, self.kernels[0], &self.batch, sizeof(Batch), grid)

    cdef launch_chain(self):
        cdef Chain* chain = &self.chain
        if chain.batch.count == 1:
            return self.launch_alone(self.large, chain.batch.ops)
        if self.tape is not None:
            self.tape.forget_temporaries()
        plan(chain)
        cdef int warps = min(<int>k.MAX_CHAIN_WARPS, <int>k.MAX_SLOTS // max(chain.slot_count, 1))
        cdef i64 per_block = warps * k.CHAIN_TILE, blocks = (chain.batch.ops[0].size + per_block - 1) // per_block
        cdef Grid grid = Grid(blocks, 1, warps * WARP, chain.slot_count * per_block * sizeof(float))
        queue(self.gpu, self.tape, self.kernels[1 + self.has_rare], chain, sizeof(Chain), grid)

    cdef launch_alone(self, Work single, Elementwise* op):
        queue(self.gpu, self.tape, single, op, sizeof(Elementwise), grid_of_one(op))

    cdef void forget(self, size_t address, size_t nbytes) noexcept:
        cdef int i
        for i in range(self.chain.batch.count):
            if address <= <size_t>self.chain.batch.ops[i].out < address + nbytes:
                self.chain.routes[i].is_stored = False

    cdef bint has_room(self, Elementwise* op, int spread) noexcept:
        """Returns whether the op can join the pending ones, with the same results as if each ran in order."""
        cdef Batch* chain = &self.chain.batch
        if op.size <= MAX_SMALL_SIZE:  # It overtakes the chain, whose threads take other elements.
            return self.batch.count < k.MAX_BATCHED and not (
                conflicts(&self.batch, op, spread, True) or conflicts(chain, op, spread, False)
            )
        cdef int i, operands = 2 + (op.keep != 0)
        for i in range(chain.count):
            operands += 2 + (chain.ops[i].keep != 0)
        if chain.count == k.MAX_BATCHED or operands > k.MAX_SLOTS or (chain.count and chain.ops[0].size != op.size):
            return False
        return not conflicts(chain, op, spread, True)


cdef Grid grid_of_one(Elementwise* op) noexcept:
    return Grid((op.size + 4 * THREADS - 1) // (4 * THREADS), 1, THREADS, 0)


cdef defer(Device gpu, Work single, int formula, int spread, Elementwise* op):
    """Defers the op, whose own kernel is `single`. No other library may have access to the op's memory."""
    cdef PendingOps pending = pending_of(gpu)
    cdef bint is_large = op.size > MAX_SMALL_SIZE, is_rare = is_large and k.is_rare(formula, spread)
    cdef Batch* batch = &pending.chain.batch if is_large else &pending.batch
    cdef int kernel
    while True:
        if not pending.has_room(op, spread):
            pending.flush()
        kernel = 1 + (is_rare or pending.has_rare) if is_large else 0
        if not batch.count or pending.kernels[kernel] is not None:
            break
        pending.kernels[kernel] = gpu.function(KERNELS[kernel])  # Other threads may run here, and add ops.
    cdef int at = batch.count
    batch.ops[at], batch.formulas[at], batch.spreads[at] = op[0], formula, spread
    batch.count, pending.count = at + 1, pending.count + 1
    if is_large:
        pending.large, pending.has_rare, pending.chain.routes[at].is_stored = single, pending.has_rare or is_rare, True
    else:
        pending.small = single


cdef PendingOps pending_of(Device gpu):
    cdef Tape tape = tape_of(gpu)
    if (gpu.backlog if tape is None else tape.backlog) is None:
        created = PendingOps(gpu, tape)  # A garbage collection may let another thread run here.
        if tape is not None:
            tape.backlog = created
        elif gpu.backlog is None:
            gpu.backlog = created
    return <PendingOps>(gpu.backlog if tape is None else tape.backlog)


cdef bint conflicts(Batch* batch, Elementwise* op, int spread, bint shares_threads) noexcept:
    cdef int i
    for i in range(batch.count):
        if crosses_threads(&batch.ops[i], op, spread, shares_threads):
            return True
        if crosses_threads(op, &batch.ops[i], batch.spreads[i], shares_threads):
            return True
    return False


cdef bint crosses_threads(Elementwise* writer, Elementwise* other, int spread, bint shares_threads) noexcept:
    """Returns whether `other` uses an element that a different thread of `writer` writes."""
    cdef const float* own = writer.out if shares_threads else NULL
    if other.x != own and is_written(writer, other.x, other.size):
        return True
    if other.out != own and is_written(writer, other.out, other.size):
        return True
    if spread == k.MATRIX:
        return other.v != own and is_written(writer, other.v, other.size)
    if spread == k.COLUMN or spread == k.ROW:
        return is_written(writer, other.v, other.rows if spread == k.COLUMN else other.size // other.rows)
    return False


cdef inline bint is_written(Elementwise* writer, const float* first, i64 size) noexcept:
    return first < writer.out + writer.size and writer.out < first + size


cdef void plan(Chain* chain) noexcept:
    """Routes each operand. A matrix is read from memory at most once, and only its last value is stored."""
    cdef const float* matrices[k.MAX_SLOTS]  # The matrix that each slot stands for.
    cdef Elementwise* op
    cdef Route* route
    cdef int i, writer
    chain.slot_count = chain.input_count = chain.broadcasts = 0
    for i in range(chain.batch.count):
        op, route = &chain.batch.ops[i], &chain.routes[i]
        route.x = route.v = route.old = route.saved = k.NO_SLOT
        if chain.batch.formulas[i] != k.ASSIGN and not (i and chain.batch.ops[i - 1].out == op.x):
            route.x = slot_of(chain, matrices, op.x, i)
        if chain.batch.spreads[i] == k.MATRIX:
            route.v = slot_of(chain, matrices, op.v, i)
        elif chain.batch.spreads[i] != k.SCALAR:
            route.v = chain.slot_count
            matrices[route.v] = NULL
            chain.slot_count += 1
            chain.broadcasts |= 1 << i
        if op.keep != 0:
            route.old = slot_of(chain, matrices, op.out, i)
        writer = last_writer(chain, op.out, i)
        if writer >= 0:
            chain.routes[writer].is_stored = False
    for i in range(chain.batch.count):
        route = &chain.routes[i]
        route.only_forwards = route.old == k.NO_SLOT and route.saved == k.NO_SLOT and not route.is_stored


cdef int slot_of(Chain* chain, const float** matrices, const float* matrix, int reader) noexcept:
    """Returns the slot in which the op `reader` finds the matrix, after arranging that it is there."""
    cdef int slot = 0, writer = last_writer(chain, matrix, reader)
    while slot < chain.slot_count and matrices[slot] != matrix:
        slot += 1
    if slot == chain.slot_count:
        matrices[slot] = matrix
        chain.slot_count += 1
        if writer < 0:
            chain.inputs[chain.input_count], chain.input_slots[chain.input_count] = matrix, slot
            chain.input_count += 1
    if writer >= 0:
        chain.routes[writer].saved = slot
    return slot


cdef int last_writer(Chain* chain, const float* matrix, int before) noexcept:
    """Returns the last earlier op that writes the matrix, or -1."""
    cdef int i = before - 1
    while i >= 0 and chain.batch.ops[i].out != matrix:
        i -= 1
    return i
