"""Launches kernels straight through the driver, with no Python overhead per call."""

from cudamat.runtime.work cimport Grid, Work

ctypedef int (*Push)(void*) noexcept nogil
ctypedef int (*Pop)(void**) noexcept nogil
ctypedef int (*LaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                             void**, void**) noexcept nogil


cdef class Context:
    """Wraps a CUDA context, which is the thread's current one inside `with`. The caller's is restored afterward.

    `entry_point(name)` finds a driver function, and `fail(status, call)` raises.
    """

    def __init__(self, size_t handle, entry_point, fail):
        self.handle, self.fail = <void*>handle, fail
        self.push_current = <void*><size_t>entry_point("cuCtxPushCurrent")
        self.pop_current = <void*><size_t>entry_point("cuCtxPopCurrent")
        self.launch_kernel = <void*><size_t>entry_point("cuLaunchKernel")

    cdef push(self):
        cdef int status = (<Push>self.push_current)(self.handle)
        if status:
            self.fail(status, "cuCtxPushCurrent")

    cdef pop(self):
        cdef void* popped
        cdef int status = (<Pop>self.pop_current)(&popped)
        if status:
            self.fail(status, "cuCtxPopCurrent")

    def __enter__(self):
        self.push()

    def __exit__(self, *_):
        self.pop()


cdef class Function(Work):
    """Wraps a loaded kernel. Only a kernel that takes a single struct can run as `Work`; others run in graphs."""

    def __init__(self, Context context, size_t handle):
        self.context, self.handle = context, <void*>handle

    @property
    def address(self):
        return <size_t>self.handle

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.context.push()
        cdef int status = (<LaunchKernel>self.context.launch_kernel)(
            self.handle, grid.blocks_x, grid.blocks_y, 1, grid.threads, 1, 1, grid.shared_bytes, <void*>stream,
            &arguments, NULL)
        self.context.pop()
        if status:
            self.context.fail(status, "cuLaunchKernel")
