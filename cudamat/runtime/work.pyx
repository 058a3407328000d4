"""Submits matrix ops to a device: at once or, while their thread is recording, onto a tape."""

from cpython.pythread cimport PyThread_get_thread_ident

from cudamat.runtime.memory cimport Device

from cudamat.runtime.dtypes import INT64
from cudamat.runtime.errors import CaptureError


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
        self.device, self.kept, self.steps = device, set(), []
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
