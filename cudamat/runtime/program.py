"""Runs a fixed list of launches as a unit, with planned memory, batched compilation and one graph launch per run."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.gpu import CudaGpu, Gpu
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.memory_plan import Plan, plan_memory


class Program:
    """Runs launches in order. After a run, a temporary buffer holds its result only if it is in `keep`.

    On a GPU, a host launch ends one graph, and the launches after it begin another.
    """

    def __init__(self, launches: Sequence[Launch], keep: Iterable[Buffer] = ()) -> None:
        self.launches = list(launches)
        self.device = device = self.launches[0].device
        self.kernels = [launch.kernel for launch in self.launches if isinstance(launch, KernelLaunch)]
        if not device.pool.exact:
            plan = self.plan({buffer.memory for buffer in keep})
            arena = Memory(device.pool, plan.nbytes)
            for memory, offset in plan.offsets.items():
                memory.place(arena, offset)
        self.calls: Sequence[Callable[[], None]] = self.launches  # The host's calls for each run.
        if isinstance(device, CudaGpu):
            device.load(self.kernels)
            self.calls = list(_graphs_and_host_calls(device, self.launches))
        elif isinstance(device, Gpu):  # A described GPU cannot run anything.
            device.compile(self.kernels)
            self.calls = []

    def plan(self, keep: Collection[Memory]) -> Plan:
        return plan_memory(self.launches, keep)

    def __call__(self) -> None:
        for call in self.calls:
            call()


def _graphs_and_host_calls(gpu: CudaGpu, launches: Sequence[Launch]) -> Iterator[Callable[[], None]]:
    from cudamat.runtime.graphs import graph_of_launches

    for is_host, group in itertools.groupby(launches, lambda launch: isinstance(launch, HostLaunch)):
        segment = list(group)
        yield from segment if is_host else [graph_of_launches(gpu, segment, dependencies(segment))]
