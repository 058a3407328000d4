cdef class Pool:
    cdef dict cache
    cdef object source
    cdef size_t cache_limit
    cdef readonly size_t used, cached
    cdef public size_t peak
    cdef public bint exact
    cdef size_t block_size(self, size_t nbytes) noexcept
    cdef size_t take(self, size_t size) except 0
    cdef give(self, size_t address, size_t size)


cdef class Memory:
    cdef Pool pool
    cdef Memory arena
    cdef size_t block
    cdef readonly size_t nbytes, address
    cpdef allocate(self)


cdef class Device:
    cdef readonly Pool pool
    cdef readonly bint is_gpu
    cdef readonly dict matrix_kernels
    cdef public unsigned long long random_seed, random_draws


cdef class Buffer:
    cdef readonly Device device
    cdef readonly Memory memory
    cdef readonly object dtype
    cdef readonly tuple shape
    cdef readonly size_t offset, nbytes
    cdef readonly long long pitch, length
    cdef void* pointer(self) except NULL
