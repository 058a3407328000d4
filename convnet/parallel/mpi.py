"""Connects the ranks that an MPI launcher started. Importing this module starts MPI."""

import math
import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from mpi4py import MPI
from mpi4py.util import pkl5

from convnet.parallel.death_notice import DeathNotice
from convnet.parallel.transport import Channel

FLUSH_SECONDS = 0.5  # for the launcher to pass on what was printed, which an abort would lose
SPIN_SECONDS, MAX_SLEEP_SECONDS = 2e-3, 2e-3


class MpiChannel:
    def __init__(self) -> None:
        self.communicator = MPI.COMM_WORLD.Dup()
        self._bulk = pkl5.Intracomm(self.communicator)

    def barrier(self, seconds: float = math.inf) -> bool:
        """Polls, because MPI's own waits keep a core busy."""
        request, began = self.communicator.Ibarrier(), time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - began) > seconds:
                return False
            if waited < SPIN_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(waited / 20, MAX_SLEEP_SECONDS))
        return True

    def allgather(self, value: Any) -> list[Any]:
        return self.communicator.allgather(value)

    def broadcast(self, value: Any) -> Any:
        return self._bulk.bcast(value)

    def gather(self, value: Any) -> list[Any]:
        return self._bulk.gather(value) or []


class MpiTransport:
    description = "by MPI, through the host's memory"
    errors: tuple[type[Exception], ...] = (MPI.Exception,)

    def __init__(self, how_to_resume: str = "") -> None:
        world = MPI.COMM_WORLD
        self.index, self.count = world.rank, world.size
        self.is_thread_safe = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        if not self.is_thread_safe:
            self.description += ", with no overlap, as this MPI does not grant MPI_THREAD_MULTIPLE"
        self._notice = DeathNotice(
            f"error: rank {self.index} (process {os.getpid()} on {socket.gethostname()}) died. {how_to_resume}"
        )
        self.collectives: Channel = MpiChannel()
        self.shutdown: Channel = MpiChannel()
        self._gradients = MpiChannel()
        self.neighbors: Sequence[int] = world.Split_type(MPI.COMM_TYPE_SHARED, self.index).allgather(self.index)

    def average(self, values: np.ndarray) -> None:
        self._gradients.barrier()
        self._gradients.communicator.Allreduce(MPI.IN_PLACE, values)
        values /= self.count

    def abort(self, status: int) -> NoReturn:
        self._notice.cancel()
        time.sleep(FLUSH_SECONDS)
        MPI.COMM_WORLD.Abort(status)
        os._exit(status)  # The standard lets MPI_Abort return.
