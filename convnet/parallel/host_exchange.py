"""Averages buffers through the host's memory, on a thread of its own, while the device keeps working."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence

import numpy as np

from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


class HostExchange:
    """Passes the buckets to `average_in_place` one at a time, in the order in which they were started.

    Without `in_thread`, a bucket is averaged by the thread that starts it, which waits.
    """

    def __init__(self, average_in_place: Callable[[np.ndarray], None], in_thread: bool = True) -> None:
        self._average_in_place, self._in_thread = average_in_place, in_thread
        self._started: queue.SimpleQueue[np.ndarray] = queue.SimpleQueue()
        self._finished: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        if in_thread:
            # Python would wait for any other kind of thread as it exits, and this one may be waiting for a dead rank.
            threading.Thread(target=self._work, name="convnet-averaging", daemon=True).start()

    def average(self, buffers: Sequence[Buffer]) -> tuple[list[Launch], list[Launch]]:
        ends = list(itertools.accumulate(buffer.length for buffer in buffers))
        values = np.empty(ends[-1], np.float32)
        parts = np.split(values, ends[:-1])

        def start(*buffers: Buffer) -> None:
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.device.copy_out(part, buffer.address)
            (self._started.put if self._in_thread else self._average_in_place)(values)

        def finish(*buffers: Buffer) -> None:
            if self._in_thread and (error := self._finished.get()):
                raise error
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.device.copy_in(buffer.address, part)

        return [HostLaunch(start, buffers, buffers)], [HostLaunch(finish, buffers, buffers)]

    def _work(self) -> None:
        while True:
            try:
                self._average_in_place(self._started.get())
            except Exception as error:
                self._finished.put(error)
            else:
                self._finished.put(None)
