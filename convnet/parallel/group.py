"""The ranks of a job of several processes, over any transport."""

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

PATIENCE = 3.0  # seconds that a rank which is out of step waits for the others to fail too


class RankGroup(Ranks):
    """Call `settle_on` before `averaging`, and `leave` at the end. The first rank prints all ranks' `remarks`.

    No signal handler may raise during a collective operation, as this rank would then miss how it ended.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport, self._collectives = transport, transport.collectives
        self.index, self.count, self.neighbours = transport.index, transport.count, transport.neighbours
        self.remarks = SharedStderr(sys.stderr, speaks=self.is_first)
        self._heeded: list[StopSignals] = []
        self._has_shared_error = self._is_out_of_step = False

    def settle_on(self, device: Device) -> None:
        own = self.neighbours[0], device.bus_id if isinstance(device, CudaGpu) else None
        self._device, self._places = device, self.gather(own)
        self.sharers = self._places.count(own)
        if len({bus_id is None for _, bus_id in self._places}) > 1:
            raise ConvnetError("some ranks are on a GPU, and some on the CPU; give all one kind, with --device.")

    def gather(self, value: T) -> list[T]:
        return self._meet(value, None)

    def from_first(self, make: Callable[[], T]) -> T:
        with self.together():
            value = make() if self.is_first else None
        return self._collectives.broadcast(value)

    def in_turns(self, items: Iterable[T], each: int = 1) -> Iterator[T]:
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
                self._meet(None, error)
            raise
        self.meet()

    @contextlib.contextmanager
    def stopping_on(self, signals: StopSignals) -> Iterator[None]:
        self._heeded.append(signals)
        try:
            yield
        finally:
            self._heeded.pop()

    def averaging(self, launches: Sequence[Launch], buffers: Sequence[Buffer]) -> list[Launch]:
        planned = self.from_first(lambda: buckets.plan(launches, buffers))
        return buckets.insert(launches, buffers, planned, self._exchange)

    def describe(self) -> str:
        machines = len({first for first, _ in self._places})
        where = f" on {machines} machines" * (machines > 1)
        way = self._transport.description if isinstance(self._exchange, HostExchange) else "by NCCL"
        return f"{self.count} rank{'s' * (self.count > 1)}{where}: gradients are averaged {way}."

    def leave(self, status: int) -> int:
        """Returns the job's exit status; or ends the job at once, if the others may be waiting for this rank."""
        shutdown = self._transport.shutdown
        if not shutdown.barrier(PATIENCE if self._is_out_of_step else math.inf):
            self.remarks.say([*self.remarks.take(), f"Rank {self.index} ends the job."])
            self._transport.abort(status or 1)
        statuses, lines = zip(*shutdown.allgather((status, self.remarks.take())), strict=True)
        self._say(lines)
        return max(statuses)

    def _meet(self, value: T, error: BaseException | None) -> list[T]:
        self._collectives.barrier()
        if not error and any(signals.received for signals in self._heeded):
            error = Stopped()
        values, errors, lines = zip(*self._collectives.allgather((value, error, self.remarks.take())), strict=True)
        self._has_shared_error = any(errors)
        self._say(lines)
        if self._has_shared_error:
            raise next(filter(None, errors))
        return list(values)

    def _say(self, lines: Iterable[Iterable[str]]) -> None:
        if self.is_first:
            self.remarks.say(itertools.chain.from_iterable(lines))

    @functools.cached_property
    def _exchange(self) -> buckets.Exchange:
        gpu = self._device
        if isinstance(gpu, CudaGpu) and len(set(self._places)) == self.count and all(self.gather(self._has_nccl())):
            return nccl.Communicator(gpu, self.from_first(nccl.new_identity), self.index, self.count)
        return HostExchange(self._transport.average)

    def _has_nccl(self) -> bool:
        if os.environ.get("CONVNET_NCCL", "").strip().lower() == "off":
            return False
        try:
            nccl.library()
        except DeviceError as error:
            warn(f"gradients go through the host's memory, which is slow. {error}")
            return False
        return True
