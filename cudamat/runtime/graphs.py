"""Builds CUDA graphs from a tape, or from launches, where independent launches become parallel branches."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from cudamat.runtime import compiler
from cudamat.runtime.cuda_context import CudaContext, destroy_with
from cudamat.runtime.dependencies import CriticalPath
from cudamat.runtime.driver import ADD_EDGES, cu
from cudamat.runtime.launch import KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.work import Tape

SAMPLE_SECONDS, MAX_REPEATS, SAMPLES = 3e-4, 16, 3


class Executable:
    """Holds an instantiated graph. Calling it queues the whole graph on the device's stream."""

    def __init__(self, gpu: CudaContext, graph: Any) -> None:
        flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        self._gpu, self._executable = gpu, gpu.call("cuGraphInstantiate", graph, int(flags))
        destroy_with(self, gpu.call, "cuGraphExecDestroy", self._executable)

    def __call__(self) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, self._gpu.stream)


def graph_of_launches(gpu: CudaContext, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> Executable:
    """Returns an executable graph of the launches. `waits` is the result of `dependencies`."""
    graph = gpu.call("cuGraphCreate", 0)
    try:
        _add_nodes(gpu, graph, launches, waits)
        return Executable(gpu, graph)
    finally:
        gpu.call("cuGraphDestroy", graph)


def graph_of_tape(gpu: CudaContext, tape: Tape) -> Executable:
    with _captured(gpu, tape) as graph:
        return Executable(gpu, graph)


@contextlib.contextmanager
def _captured(gpu: CudaContext, work: Tape | LibraryLaunch, priority: int = 0) -> Iterator[Any]:
    """Captures `work` into a graph on a private stream, so that other threads' work stays out of it."""
    with contextlib.ExitStack() as cleanup:
        stream = gpu.call("cuStreamCreateWithPriority", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), priority)
        cleanup.callback(gpu.call, "cuStreamDestroy", stream)
        with gpu.capture_lock, gpu.context:
            gpu.call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                work.play(int(stream))
            finally:
                graph = gpu.call("cuStreamEndCapture", stream)
                cleanup.callback(gpu.call, "cuGraphDestroy", graph)
        yield graph


def time_launches(gpu: CudaContext, launches: Sequence[Launch]) -> float:
    """Returns the seconds that one sequential run of the launches takes, among many back-to-back runs."""
    start, end = (gpu.call("cuEventCreate", 0) for _ in range(2))

    def sample(repeats: int, count: int) -> float:
        chain = [*launches] * repeats
        graph, times = graph_of_launches(gpu, chain, [[i - 1] if i else [] for i in range(len(chain))]), []
        for _ in range(count):
            graph()  # This run keeps the GPU busy while the timed one is queued.
            gpu.call("cuEventRecord", start, gpu.stream)
            graph()
            gpu.call("cuEventRecord", end, gpu.stream)
            gpu.synchronize()
            times.append(gpu.call("cuEventElapsedTime", start, end) / 1e3 / repeats)
        return min(times)

    try:
        return sample(min(int(SAMPLE_SECONDS / sample(1, 1)) + 1, MAX_REPEATS), SAMPLES)
    finally:
        gpu.call("cuEventDestroy", start)
        gpu.call("cuEventDestroy", end)


def _add_nodes(gpu: CudaContext, graph: Any, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> None:
    path = CriticalPath(waits)
    nodes: list[Any] = []
    high_priority = cu.CUkernelNodeAttrValue()
    _, high_priority.priority = gpu.call("cuCtxGetStreamPriorityRange")
    has_programmatic_edges = gpu.chip.capability >= 90 and gpu.call("cuDriverGetVersion") >= 12030
    programmatic = cu.CUgraphEdgeData()
    programmatic.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    programmatic.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    for position, (launch, earlier) in enumerate(zip(launches, waits, strict=True)):
        if isinstance(launch, LibraryLaunch):
            is_high_priority = launch.is_high_priority or path.is_critical(position)
            with _captured(gpu, launch, high_priority.priority if is_high_priority else 0) as child:
                awaited = [nodes[other] for other in earlier]
                nodes.append(gpu.call("cuGraphAddChildGraphNode", graph, awaited, len(awaited), child))
            continue
        assert isinstance(launch, KernelLaunch)
        is_programmatic = has_programmatic_edges and compiler.supports_dependent_launch(launch.kernel.name)
        predecessor = path.predecessor(position) if is_programmatic else None
        # Programmatic dependent launch works only after a kernel.
        if predecessor is not None and not isinstance(launches[predecessor], KernelLaunch):
            predecessor = None
        nodes.append(_add_kernel_node(gpu, graph, launch, [nodes[other] for other in earlier if other != predecessor]))
        if predecessor is not None:
            gpu.call(ADD_EDGES, graph, [nodes[predecessor]], [nodes[-1]], [programmatic], 1)
        if launch.is_cooperative:
            cooperative = cu.CUkernelNodeAttrValue()
            cooperative.cooperative = 1
            gpu.call(
                "cuGraphKernelNodeSetAttribute",
                nodes[-1],
                cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                cooperative,
            )
        if path.is_critical(position):
            priority = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY
            gpu.call("cuGraphKernelNodeSetAttribute", nodes[-1], priority, high_priority)


def _add_kernel_node(gpu: CudaContext, graph: Any, launch: KernelLaunch, awaited: list[Any]) -> Any:
    with gpu.context:  # Encoding a tensor map needs the context.
        arguments = launch.packed_arguments
    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = gpu.function(launch.kernel).address, ctypes.addressof(pointers)
    node.gridDimX, node.gridDimY, node.gridDimZ = *launch.grid, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    node.sharedMemBytes = launch.kernel.shared_bytes
    return gpu.call("cuGraphAddKernelNode", graph, awaited, len(awaited), node)
