"""Captures the body of a loop, so that it replays as one graph launch."""

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from cudamat.matrix import storage
from cudamat.ops import matrices, routines
from cudamat.runtime.errors import CaptureError
from cudamat.runtime.work import Tape, refuse_while_recording


class Capture:
    """Holds the operations that `capture` recorded, and keeps alive all memory that they use."""

    def __init__(self) -> None:
        self._tape = Tape(storage.use_device())
        self._run: Callable[[], None] | None = None
        self._is_used, self._lock = False, threading.Lock()
        self._random_state: tuple[int, int] | None = None  # A copy of what the device holds.

    def __enter__(self) -> Self:
        if self._is_used:
            raise CaptureError("A capture records once: call capture() again for a new one.")
        self._tape.start()
        self._is_used = True
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        tape = self._tape
        device: Any = tape.device
        try:
            if tape.draws and not failure:
                routines.run("count_draws", (1, 1), tape.random_state, tape.draws)
        finally:
            tape.stop()
        if failure:
            self._tape = Tape(device)
        elif device.is_gpu and len(tape):
            from cudamat.runtime.graphs import graph_of_tape

            self._run = graph_of_tape(device, tape)
        else:
            self._run = lambda: tape.play(0)

    def replay(self) -> None:
        """Queues the recorded operations once, on the matrices' current contents and with new random numbers."""
        tape = self._tape
        if self._run is None:
            raise CaptureError("There is nothing to replay until the `with capture()` block has ended without error.")
        refuse_while_recording(tape.device, "replay")
        with self._lock:
            if tape.draws:
                seed, first = matrices.take_draws(tape.draws)
                if (seed, first) != self._random_state:
                    tape.random_state.upload(np.array([seed, first], np.uint64).view(np.int64))
                self._random_state = seed, first + tape.draws
            self._run()


def capture() -> Capture:
    """Records this thread's operations inside `with capture() as step:`, and runs them on each `step.replay()`.

    Shapes, slices and Python numbers are fixed as recorded, and a replay binds no names: write `w += g`, and not `w = w
    + g`. Transfers to and from the host are refused inside.
    """
    return Capture()
