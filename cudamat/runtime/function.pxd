from cudamat.runtime.work cimport Work


cdef class Context:
    cdef void* handle
    cdef void* get_current
    cdef void* set_current
    cdef void* launch_kernel
    cdef object fail
    cpdef activate(self)


cdef class Function(Work):
    cdef Context context
    cdef void* handle
