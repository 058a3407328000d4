"""The per-call path to the GPU: launches that go to the driver with no Python in between."""

ctypedef int (*GetCurrent)(void**) noexcept nogil
ctypedef int (*SetCurrent)(void*) noexcept nogil
ctypedef int (*LaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                             void**, void**) noexcept nogil


cdef class Context:
    """A CUDA context and its stream. `entry_point(name)` finds a driver function; `fail(status, call)` raises."""

    def __init__(self, size_t handle, size_t stream, entry_point, fail):
        self.handle, self.stream, self.fail = <void*>handle, stream, fail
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


cdef class Function:
    """A loaded kernel."""

    def __init__(self, Context context, size_t handle):
        self.context, self.handle = context, <void*>handle

    @property
    def address(self):
        return <size_t>self.handle

    cdef launch(self, unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared, void** arguments):
        self.context.activate()
        cdef int status = (<LaunchKernel>self.context.launch_kernel)(
            self.handle, blocks_x, blocks_y, 1, threads, 1, 1, shared, <void*>self.context.stream, arguments, NULL)
        if status:
            self.context.fail(status, "cuLaunchKernel")
