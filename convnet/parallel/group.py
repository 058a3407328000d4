"""Implements the collective operations of several processes, over any transport."""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from convnet.parallel import buckets
from convnet.parallel.host_exchange import HostExchange
from convnet.parallel.ranks import Ranks, T
from convnet.parallel.shared_stderr import SharedStderr
from convnet.parallel.transport import Transport
from convnet.support.errors import ConvnetError
from convnet.support.notices import warn
from convnet.support.stopping import Stopped, StopSignals
from cudamat.runtime import nccl
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer, Device

ABORT_SECONDS = 3.0  # seconds that a rank which is out of step waits for the others to fail too


class RankGroup(Ranks):
    """Joins a job's ranks. Call `set_device` before `with_all_reduce`, and `leave` at the end.

    Rank 0 prints all `stderr`. No signal handler may raise during a collective operation, as this rank would then miss
    how it ended.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self._collectives = transport, transport.collectives
        self.index, self.count, self.neighbors = transport.index, transport.count, transport.neighbors
        self.stderr = SharedStderr(sys.stderr, prints=self.is_first)
        self._stop_signals: list[StopSignals] = []
        self._has_shared_error = self._is_out_of_step = False

    def set_device(self, device: Device) -> None:
        own = self.neighbors[0], device.bus_id if isinstance(device, CudaGpu) else None
        self._device, self._locations = device, self.gather(own)
        self.ranks_on_device = self._locations.count(own)
        if len({bus_id is None for _, bus_id in self._locations}) > 1:
            raise ConvnetError("some ranks are on a GPU, and some on the CPU; give all one kind, with --device.")

    def gather(self, value: T) -> list[T]:
        return self._allgather(value, None)

    def broadcast_from_first(self, make: Callable[[], T]) -> T:
        with self.together():
            value = make() if self.is_first else None
        return self._collectives.broadcast(value)

    def interleave(self, items: Iterable[T], each: int = 1) -> Iterator[T]:
        items = iter(items)
        while any(self.gather(bool(own := list(itertools.islice(items, each))))):
            yield from itertools.chain.from_iterable(self._collectives.gather(own))

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        self._has_shared_error = False
        try:
            yield
        except BaseException as error:
            # After anything but a user's error or a signal, the others may be waiting inside a step.
            self._is_out_of_step |= isinstance(error, Exception) and not isinstance(error, ConvnetError | OSError)
            if isinstance(error, self._transport.errors):
                raise DeviceError(f"communication failed in rank {self.index}: {error}") from None
            if not (self._has_shared_error or self._is_out_of_step):
                self._allgather(None, error)
            raise
        self.barrier()

    @contextlib.contextmanager
    def stopping_on(self, signals: StopSignals) -> Iterator[None]:
        self._stop_signals.append(signals)
        try:
            yield
        finally:
            self._stop_signals.pop()

    def with_all_reduce(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        planned = self.broadcast_from_first(lambda: buckets.plan(launches, buffers))
        return buckets.insert(launches, buffers, planned, self._exchange)

    def all_reduce_after(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        written = self.broadcast_from_first(lambda: [*itertools.chain(*buckets.plan(launches, buffers))])
        return buckets.insert([], buffers, [written] if written else [], self._exchange)

    def describe(self) -> str:
        machines = len({first for first, _ in self._locations})
        where = f" on {machines} machines" * (machines > 1)
        way = self._transport.description if isinstance(self._exchange, HostExchange) else "by NCCL"
        return f"{self.count} rank{'s' * (self.count > 1)}{where}: gradients are averaged {way}."

    def leave(self, status: int) -> int:
        """Returns the job's exit status; or ends the job at once, if the others may be waiting for this rank."""
        shutdown = self._transport.shutdown
        if not shutdown.barrier(ABORT_SECONDS if self._is_out_of_step else math.inf):
            self.stderr.print_new([*self.stderr.take(), f"Rank {self.index} ends the job."])
            self._transport.abort(status or 1)
        statuses, lines = zip(*shutdown.allgather((status, self.stderr.take())), strict=True)
        self._print(lines)
        return max(statuses)

    def _allgather(self, value: T, error: BaseException | None) -> list[T]:
        self._collectives.barrier()
        if not error and any(signals.received for signals in self._stop_signals):
            error = Stopped()
        values, errors, lines = zip(*self._collectives.allgather((value, error, self.stderr.take())), strict=True)
        self._has_shared_error = any(errors)
        self._print(lines)
        if self._has_shared_error:
            raise next(filter(None, errors))
        return list(values)

    def _print(self, lines: Iterable[Iterable[str]]) -> None:
        if self.is_first:
            self.stderr.print_new(itertools.chain.from_iterable(lines))

    @functools.cached_property
    def _exchange(self) -> buckets.Exchange:
        gpu = self._device
        if isinstance(gpu, CudaGpu) and len(set(self._locations)) == self.count and all(self.gather(self._has_nccl())):
            return nccl.Communicator(gpu, self.broadcast_from_first(nccl.new_identity), self.index, self.count)
        return HostExchange(self._transport.average, self._transport.is_thread_safe)

    def _has_nccl(self) -> bool:
        if os.environ.get("CONVNET_NCCL", "").strip().lower() == "off":
            return False
        try:
            nccl.library()
        except DeviceError as error:
            warn(f"gradients go through the host's memory, which is slow. {error}")
            return False
        return True
