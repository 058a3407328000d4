"""The per-call path to the GPU: launches that go to the driver with no Python in between."""

from cudamat.runtime.work cimport Grid, Work

cdef enum:
    MOST_ARGUMENTS = 32

ctypedef int (*GetCurrent)(void**) noexcept nogil
ctypedef int (*SetCurrent)(void*) noexcept nogil
ctypedef int (*LaunchKernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                             void**, void**) noexcept nogil


cdef class Context:
    """A CUDA context. `entry_point(name)` finds a driver function; `fail(status, call)` raises."""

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
    """A loaded kernel."""

    def __init__(self, Context context, size_t handle):
        self.context, self.handle = context, <void*>handle

    @property
    def address(self):
        return <size_t>self.handle

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.launch(grid, &arguments, stream)

    def launch_packed(self, blocks, threads, shared_bytes, arguments, stream):
        """For a kernel with several parameters, given the bytes of each."""
        cdef void* pointers[MOST_ARGUMENTS]
        if len(arguments) > MOST_ARGUMENTS:
            raise ValueError(f"A kernel takes at most {MOST_ARGUMENTS} arguments.")
        for i in range(len(arguments)):
            pointers[i] = <char*><bytes?>arguments[i]
        self.launch(Grid(blocks[0], blocks[1], threads, shared_bytes), pointers, stream)

    cdef launch(self, Grid grid, void** arguments, size_t stream):
        self.context.activate()
        cdef int status = (<LaunchKernel>self.context.launch_kernel)(
            self.handle, grid.blocks_x, grid.blocks_y, 1, grid.threads, 1, 1, grid.shared_bytes, <void*>stream,
            arguments, NULL)
        if status:
            self.context.fail(status, "cuLaunchKernel")
