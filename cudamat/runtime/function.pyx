"""Launches kernels straight through the driver, with no Python overhead per call."""

from cudamat.runtime.work cimport Grid, Work

ctypedef int (*GetCurrent)(void**) noexcept nogil
ctypedef int (*SetCurrent)(void*) noexcept nogil
ctypedef int (*LaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                             void**, void**) noexcept nogil


cdef class Context:
    """Wraps a CUDA context. `entry_point(name)` finds a driver function, and `fail(status, call)` raises."""

    def __init__(self, size_t handle, entry_point, fail):
        self.handle, self.fail = <void*>handle, fail
        self.get_current = <void*><size_t>entry_point("cuCtxGetCurrent")
        self.set_current = <void*><size_t>entry_point("cuCtxSetCurrent")
        self.launch_kernel = <void*><size_t>entry_point("cuLaunchKernel")

    cpdef activate(self):
        """Makes this the calling thread's context: a new thread has none, and other libraries switch it."""
        cdef void* current = NULL
        cdef int status = (<GetCurrent>self.get_current)(&current)
        if not status and current != self.handle:
            status = (<SetCurrent>self.set_current)(self.handle)
        if status:
            self.fail(status, "cuCtxSetCurrent")


cdef class Function(Work):
    """Wraps a loaded kernel. Only a kernel that takes a single struct can run as `Work`; others run in graphs."""

    def __init__(self, Context context, size_t handle):
        self.context, self.handle = context, <void*>handle

    @property
    def address(self):
        return <size_t>self.handle

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.context.activate()
        cdef int status = (<LaunchKernel>self.context.launch_kernel)(
            self.handle, grid.blocks_x, grid.blocks_y, 1, grid.threads, 1, 1, grid.shared_bytes, <void*>stream,
            &arguments, NULL)
        if status:
            self.context.fail(status, "cuLaunchKernel")
