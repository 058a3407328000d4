from cudamat.runtime.memory cimport Buffer, Device

cdef struct Grid:
    unsigned blocks_x, blocks_y, threads, shared_bytes


cdef class Work:
    cdef run(self, void* arguments, Grid grid, size_t stream)


cdef class Tape:
    cdef readonly Device device
    cdef readonly set kept
    cdef readonly unsigned long long draws
    cdef readonly Buffer random_state
    cdef list steps


cdef Tape tape_of(Device device)
cdef submit(Device device, Work work, void* arguments, size_t nbytes, Grid grid)
