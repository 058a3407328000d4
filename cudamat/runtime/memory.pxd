cdef class Pool:
    cdef dict cache
    cdef list lent
    cdef object source, releasing
    cdef size_t cache_limit
    cdef readonly size_t used, cached, reservations, reuses
    cdef public size_t peak, limit
    cdef public bint exact
    cdef size_t block_size(self, size_t nbytes) noexcept
    cdef size_t take(self, size_t size) except 0
    cdef size_t reserve(self, size_t size) except? 0
    cdef give(self, size_t address, size_t size, bint was_lent)
    cdef reclaim(self)


cdef class Memory:
    cdef Pool pool
    cdef object owner
    cdef bint is_lent  # Whether another library may use it.
    cdef size_t block
    cdef public object origin  # If set, this memory stands in for elements elsewhere. See `Buffer.refresh`.
    cdef readonly size_t nbytes, address
    cpdef allocate(self)


cdef class Buffer


cdef class Backlog:
    cdef int count
    cdef flush(self)
    cdef launch(self)
    cdef void forget(self, size_t address, size_t nbytes) noexcept


cdef class Device:
    cdef readonly Pool pool
    cdef readonly bint is_gpu
    cdef readonly dict matrix_kernels
    cdef dict tapes
    cdef public size_t stream
    cdef Backlog backlog
    cpdef flush(self)
    cdef Buffer floats(self, long long count)


cdef class Buffer:
    cdef readonly Device device
    cdef readonly Memory memory
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef readonly size_t offset, nbytes
    cdef readonly long long pitch, length
    cdef void* pointer(self) except NULL
    cpdef refresh(self)
    cpdef write_back(self)


cdef Buffer floats_in(Device device, Memory memory, size_t offset, long long count)
