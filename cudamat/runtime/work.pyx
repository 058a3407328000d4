"""Submits matrix ops to a device: at once or, while their thread is recording, onto a tape."""

from cpython.list cimport PyList_GET_ITEM
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport _Py_REFCNT

from cudamat.runtime.memory cimport Device, Memory

from cudamat.runtime.dtypes import INT64
from cudamat.runtime.errors import CaptureError

cdef enum:
    RECENT_ALLOCATIONS = 64  # The deferred ops cannot have more operands.


cdef class Work:
    """Runs a kernel, a loop or a library call that takes one struct. Only a GPU uses `grid` and `stream`."""

    cdef run(self, void* arguments, Grid grid, size_t stream):
        raise NotImplementedError


cdef class Step:
    cdef Work work
    cdef bytearray arguments
    cdef Grid grid


cdef class Tape:
    """Records work to run later. `kept` keeps alive what the work needs; a buffer joins when its address is taken.

    Its `draws` of random numbers continue from `random_state`, which holds a seed and a draw counter.
    """

    def __init__(self, Device device):
        self.device, self.kept, self.steps, self.allocated = device, set(), [], []
        self.random_state = device.empty((2,), INT64)

    def __len__(self):
        return len(self.steps)

    def start(self):
        """Records what the calling thread submits, until `stop`."""
        if PyThread_get_thread_ident() in self.device.tapes:
            raise CaptureError("Captures cannot be nested: end one before starting the next.")
        self.device.tapes[PyThread_get_thread_ident()] = self

    def stop(self):
        for thread, tape in list(self.device.tapes.items()):
            if tape is self:
                del self.device.tapes[thread]
        if self.backlog is not None:
            self.backlog.flush()
        self.backlog = None

    def adopt(self, Memory memory):
        """Keeps memory that was allocated during the recording. No replay reads what an earlier one left there."""
        self.kept.add(memory)
        self.allocated.append(memory)

    cdef forget_temporaries(self):
        """Tells the backlog of the adopted memory that would have been freed, if the tape did not keep it."""
        cdef Py_ssize_t i, count = len(self.allocated)
        for i in range(max(count - RECENT_ALLOCATIONS, 0), count):
            if _Py_REFCNT(PyList_GET_ITEM(self.allocated, i)) == 2:  # These references are `kept` and `allocated`.
                self.backlog.forget(self.allocated[i].address, self.allocated[i].nbytes)

    def play(self, size_t stream):
        cdef Step step
        for step in self.steps:
            step.work.run(<char*>step.arguments, step.grid, stream)


cdef Tape tape_of(Device device):
    cdef Tape tape = device.tapes.get(PyThread_get_thread_ident()) if device.tapes else None
    if tape is not None and tape.device is not device:
        raise CaptureError(f"A capture records work on {tape.device} alone, and this matrix is on {device}.")
    return tape


cdef submit(Device device, Work work, void* arguments, size_t nbytes, Grid grid):
    cdef Tape tape = tape_of(device)
    if tape is None:
        device.flush()
    elif tape.backlog is not None:
        tape.backlog.flush()
    queue(device, tape, work, arguments, nbytes, grid)


cdef queue(Device device, Tape tape, Work work, void* arguments, size_t nbytes, Grid grid):
    """Puts work on the tape or else on the device's stream, ahead of any deferred ops."""
    if tape is None:
        return work.run(arguments, grid, device.stream)
    cdef Step step = Step.__new__(Step)
    step.work, step.arguments, step.grid = work, bytearray((<char*>arguments)[:nbytes]), grid
    tape.steps.append(step)


cdef class PythonWork(Work):
    cdef object function

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.function(stream)


def submit_call(Device device, function):
    """Submits `function(stream)`, which must queue work on that stream without synchronizing or allocating."""
    cdef PythonWork work = PythonWork.__new__(PythonWork)
    work.function = function
    submit(device, work, <char*>b"", 0, Grid(0, 0, 0, 0))


def keep_alive(Device device, resource):
    """Keeps an object that submitted work uses, other than memory, alive as long as the tape that is recording."""
    cdef Tape tape = tape_of(device)
    if tape is not None:
        tape.kept.add(resource)


def refuse_while_recording(Device device, str action):
    if PyThread_get_thread_ident() in device.tapes:
        raise CaptureError(f"Cannot {action} inside capture(), which only records: do it between replays.")
