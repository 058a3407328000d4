"""A fixed list of launches, run as a unit: memory planned, kernels compiled together, one graph launch per run."""

from collections.abc import Callable, Iterable, Sequence

from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.gpu import CudaGpu, Gpu
from cudamat.runtime.launch import KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.memory_plan import plan_memory


class Program:
    """After a run, a temporary buffer holds its result only if it is in `keep`."""

    def __init__(self, launches: Sequence[Launch], keep: Iterable[Buffer] = ()) -> None:
        self.launches = list(launches)
        self.device = device = self.launches[0].device
        self.kernels = [launch.kernel for launch in self.launches if isinstance(launch, KernelLaunch)]
        if not device.pool.exact:
            plan = plan_memory(self.launches, {buffer.memory for buffer in keep})
            arena = Memory(device.pool, plan.nbytes)
            for memory, offset in plan.offsets.items():
                memory.place(arena, offset)
        self._graph: Callable[[], None] | None = None
        if isinstance(device, CudaGpu):
            from cudamat.runtime.graphs import graph_of_launches

            device.load(self.kernels)
            self._graph = graph_of_launches(device, self.launches, dependencies(self.launches))
        elif isinstance(device, Gpu):
            device.compile(self.kernels)

    def __call__(self) -> None:
        if self._graph:
            self._graph()
        elif not isinstance(self.device, Gpu):  # a described GPU has nothing to run on
            for launch in self.launches:
                launch()
