from cudamat.runtime.work cimport Work


cdef class Context:
    cdef void* handle
    cdef void* push_current
    cdef void* pop_current
    cdef void* launch_kernel
    cdef object fail
    cdef push(self)
    cdef pop(self)


cdef class Function(Work):
    cdef Context context
    cdef void* handle
