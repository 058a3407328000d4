"""Defines what carries a job's messages: MPI under a launcher, or sockets and shared memory under --devices."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import numpy as np


class LostRankError(Exception):
    """Signals that another rank's process has ended. That rank or the supervisor reports why."""


class Channel(Protocol):
    """Offers collective operations. A rank that waits on one channel is never matched with a rank on another."""

    def barrier(self, seconds: float = math.inf) -> bool:
        """Waits for all ranks, and returns whether they arrived in time."""

    def allgather(self, value: Any) -> list[Any]:
        """Returns every rank's value, which should be small."""

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value, which may have any size."""

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value in rank 0, and nothing in the others. A value may have any size."""


class Transport(Protocol):
    index: int
    count: int
    neighbors: Sequence[int]  # the ranks on this machine
    collectives: Channel
    shutdown: Channel
    description: str  # completes "gradients are averaged ..."
    is_thread_safe: bool  # whether a second thread may call `average` while the first one uses a channel
    errors: tuple[type[Exception], ...]  # those that mean that its library has failed

    def average(self, values: np.ndarray) -> None:
        """Replaces float32 values by their mean over the ranks."""

    def abort(self, status: int) -> NoReturn:
        """Ends this process at once, and with it the job."""
