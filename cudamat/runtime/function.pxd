cdef class Context:
    cdef void* handle
    cdef readonly size_t stream
    cdef void* get_current
    cdef void* set_current
    cdef void* launch_kernel
    cdef object fail
    cpdef activate(self)


cdef class Function:
    cdef Context context
    cdef void* handle
    cdef launch(self, unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared, void** arguments)
