# The loops of matrix ops, as Work that takes the same struct as its kernel.


cdef class ElementwiseLoop(Work):
    cdef int formula, spread

    def __init__(self, formula, spread):
        self.formula, self.spread = formula, spread

    cdef run(self, void* arguments, Grid grid, size_t stream):
        native.elementwise(self.formula, self.spread, (<Elementwise*>arguments)[0])


cdef class ReductionLoop(Work):
    cdef int reducer

    def __init__(self, reducer):
        self.reducer = reducer

    cdef run(self, void* arguments, Grid grid, size_t stream):
        native.reduce(self.reducer, (<Reduction*>arguments)[0])


cdef class BlockLoop(Work):
    cdef run(self, void* arguments, Grid grid, size_t stream):
        native.copy_block((<Block*>arguments)[0])


cdef class LocalNormLoop(Work):
    cdef run(self, void* arguments, Grid grid, size_t stream):
        native.local_norm((<LocalNorm*>arguments)[0])


cdef class GemmLoop(Work):
    cdef run(self, void* arguments, Grid grid, size_t stream):
        with serial_blas():
            native.gemm((<Gemm*>arguments)[0])


cdef class RoutineLoop(Work):
    """Runs a routine of kernels/routines, and holds the signature that the C++ compiler deduced. See routine.h."""

    cdef const native.Routine* routine
    cdef readonly str header
    cdef readonly bytes signature
    cdef readonly bint by_teams

    def __init__(self, str name):
        self.routine = &native.listed_routines().at(name.encode())
        self.header = "routines/" + os.path.basename(self.routine.file.decode())
        self.signature, self.by_teams = self.routine.signature, self.routine.by_teams

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.routine.run((<Call*>arguments)[0])


def routine_names():
    return [entry.first.decode() for entry in native.listed_routines()]
