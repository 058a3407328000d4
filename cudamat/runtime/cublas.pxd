from cudamat.runtime.function cimport Context
from cudamat.runtime.work cimport Work


cdef class Cublas(Work):
    cdef Context context
    cdef void* handle
    cdef void* gemm
    cdef void* batched_gemm
    cdef void* set_stream
    cdef void* set_workspace
    cdef size_t stream, workspace
    cdef bint has_tf32
    cdef multiply(self, void* arguments, size_t stream)
