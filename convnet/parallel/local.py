"""Connects the ranks that --devices starts, through socket pairs and shared memory that they inherit.

Nothing here has a name or a port, so no other process can reach it, and nothing is left behind by a job that is killed.
"""

import contextlib
import json
import math
import mmap
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from convnet.parallel.transport import Channel, LostRankError

VARIABLE = "_CONVNET_RANK"
CHANNELS = 3
SLOT_LENGTH = 1 << 19  # floats that a rank shares at a time


class Endpoint(NamedTuple):
    """Holds one rank's number and file descriptors. Rank 0 has a socket to each other rank on each channel."""

    rank: int
    ranks: int
    memory: int
    sockets: list[list[int]]

    @property
    def descriptors(self) -> list[int]:
        return [self.memory, *(descriptor for channel in self.sockets for descriptor in channel)]

    @property
    def environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(self)}


@contextlib.contextmanager
def endpoints(count: int) -> Iterator[list[Endpoint]]:
    """Connects `count` ranks. Start them inside the block, whose end closes this process's descriptors."""
    with contextlib.ExitStack() as stack:
        memory = stack.enter_context(_unnamed_file())
        memory.truncate(4 * (count + 1) * SLOT_LENGTH)
        made = [Endpoint(rank, count, memory.fileno(), [[] for _ in range(CHANNELS)]) for rank in range(count)]
        for other in made[1:]:
            for channel in range(CHANNELS):
                for endpoint, end in zip((made[0], other), socket.socketpair(), strict=True):
                    endpoint.sockets[channel].append(stack.enter_context(end).fileno())
        yield made


def _unnamed_file() -> IO[bytes]:
    """Returns a file for shared memory. A memfd is not limited by /dev/shm, which is small in a container."""
    return open(os.memfd_create("convnet-gradients"), "rb+") if sys.platform == "linux" else tempfile.TemporaryFile()


def inherited_endpoint() -> Endpoint | None:
    """Takes this process's endpoint, if it is a rank. Its own children inherit nothing of it."""
    if VARIABLE not in os.environ:
        return None
    endpoint = Endpoint(*json.loads(os.environ.pop(VARIABLE)))
    for descriptor in endpoint.descriptors:
        os.set_inheritable(descriptor, False)
    return endpoint


class LocalChannel:
    """Implements `Channel` over sockets. Every message passes through rank 0."""

    def __init__(self, is_first: bool, sockets: Sequence[int]) -> None:
        self._is_first, self._peers = is_first, [Connection(descriptor) for descriptor in sockets]

    def barrier(self, seconds: float = math.inf) -> bool:
        deadline = time.monotonic() + seconds
        if not self._is_first:
            self._send(b"")
        for peer in self._peers:
            if seconds < math.inf and not peer.poll(max(deadline - time.monotonic(), 0)):
                return False
            self._receive(peer)
        if self._is_first:
            self._send(b"")
        return True

    def allgather(self, value: Any) -> list[Any]:
        return self.broadcast(self.gather(value))

    def broadcast(self, value: Any) -> Any:
        if not self._is_first:
            return pickle.loads(self._receive(self._peers[0]))
        self._send(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return value

    def gather(self, value: Any) -> list[Any]:
        if self._is_first:
            return [value, *(pickle.loads(self._receive(peer)) for peer in self._peers)]
        self._send(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return []

    def _send(self, message: bytes) -> None:
        try:
            for peer in self._peers:
                peer.send_bytes(message)
        except OSError:
            raise LostRankError from None

    def _receive(self, peer: Connection) -> bytes:
        try:
            return peer.recv_bytes()
        except (EOFError, OSError):
            raise LostRankError from None


class LocalTransport:
    description = "through the host's shared memory"
    is_thread_safe = True
    errors: tuple[type[Exception], ...] = ()

    def __init__(self, endpoint: Endpoint) -> None:
        self.index, self.count = endpoint.rank, endpoint.ranks
        self.neighbors: Sequence[int] = range(self.count)
        channels: list[Channel] = [LocalChannel(self.index == 0, sockets) for sockets in endpoint.sockets]
        self.collectives, self.shutdown, self._gradients = channels
        shared = np.frombuffer(mmap.mmap(endpoint.memory, 0), np.float32).reshape(self.count + 1, -1)
        self._slots, self._mean = shared[:-1], shared[-1]

    def average(self, values: np.ndarray) -> None:
        """Averages in place. Each rank sums one part of the slots in rank order, so every run gives the same bits."""
        for start in range(0, len(values), len(self._mean)):
            chunk = values[start : start + len(self._mean)]
            part = slice(*(len(chunk) * rank // self.count for rank in (self.index, self.index + 1)))
            self._slots[self.index, : len(chunk)] = chunk
            self._gradients.barrier()  # The slots are written, and the previous mean has been read.
            with np.errstate(all="ignore"):  # The trainer reports a run that has diverged.
                np.add.reduce(self._slots[:, part], out=self._mean[part])
                self._mean[part] /= self.count
            self._gradients.barrier()  # The mean is written, and the slots have been read.
            chunk[:] = self._mean[: len(chunk)]

    def abort(self, status: int) -> NoReturn:
        os._exit(status)  # An ordinary exit would wait for the GPU, which may be waiting for another rank.
