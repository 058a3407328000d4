from cudamat.runtime.memory cimport Backlog, Buffer, Device

cdef struct Grid:
    unsigned blocks_x, blocks_y, threads, shared_bytes


cdef class Work:
    cdef run(self, void* arguments, Grid grid, size_t stream)


cdef class Tape:
    cdef readonly Device device
    cdef readonly set kept
    cdef readonly unsigned long long draws
    cdef readonly Buffer random_state
    cdef list steps, allocated
    cdef Backlog backlog
    cdef forget_temporaries(self)


cdef Tape tape_of(Device device)
cdef submit(Device device, Work work, void* arguments, size_t nbytes, Grid grid)
cdef queue(Device device, Tape tape, Work work, void* arguments, size_t nbytes, Grid grid)
