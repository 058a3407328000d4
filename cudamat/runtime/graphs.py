"""CUDA graphs: of launches, with branches where those do not depend on each other; or of a tape."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from cudamat.runtime import compiler
from cudamat.runtime.cuda_context import CudaContext
from cudamat.runtime.dependencies import Schedule
from cudamat.runtime.driver import cu
from cudamat.runtime.launch import KernelLaunch, Launch, LibraryLaunch
from cudamat.runtime.work import Tape

SAMPLE_SECONDS, MOST_REPEATS, SAMPLES = 3e-4, 16, 3


class Executable:
    """Calling it queues the whole graph on the device's stream."""

    def __init__(self, gpu: CudaContext, graph: Any) -> None:
        flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        self._gpu, self._executable = gpu, gpu.call("cuGraphInstantiate", graph, int(flags))
        weakref.finalize(self, gpu.call, "cuGraphExecDestroy", self._executable).atexit = False

    def __call__(self) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, self._gpu.stream)


def graph_of_launches(gpu: CudaContext, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> Executable:
    """`waits` is as from `dependencies`."""
    graph = gpu.call("cuGraphCreate", 0)
    try:
        _fill(gpu, graph, launches, waits)
        return Executable(gpu, graph)
    finally:
        gpu.call("cuGraphDestroy", graph)


def graph_of_tape(gpu: CudaContext, tape: Tape) -> Executable:
    with _captured(gpu, tape) as graph:
        return Executable(gpu, graph)


@contextlib.contextmanager
def _captured(gpu: CudaContext, work: Tape | LibraryLaunch, priority: int = 0) -> Iterator[Any]:
    """A graph, captured on a stream of its own, so that other threads' work stays out of it."""
    with contextlib.ExitStack() as cleanup:
        stream = gpu.call("cuStreamCreateWithPriority", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING), priority)
        cleanup.callback(gpu.call, "cuStreamDestroy", stream)
        with gpu.capture_lock:
            gpu.call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                work.play(int(stream))
            finally:
                graph = gpu.call("cuStreamEndCapture", stream)
                cleanup.callback(gpu.call, "cuGraphDestroy", graph)
        yield graph


def time_launches(gpu: CudaContext, launches: Sequence[Launch]) -> float:
    """Seconds for one run of the launches in their order, among many in a row."""
    began, ended = (gpu.call("cuEventCreate", 0) for _ in range(2))

    def sample(repeats: int, count: int) -> float:
        chain = [*launches] * repeats
        graph, times = graph_of_launches(gpu, chain, [[i - 1] if i else [] for i in range(len(chain))]), []
        for _ in range(count):
            graph()  # keeps the GPU busy while the timed run is queued
            gpu.call("cuEventRecord", began, gpu.stream)
            graph()
            gpu.call("cuEventRecord", ended, gpu.stream)
            gpu.synchronize()
            times.append(gpu.call("cuEventElapsedTime", began, ended) / 1e3 / repeats)
        return min(times)

    try:
        return sample(min(int(SAMPLE_SECONDS / sample(1, 1)) + 1, MOST_REPEATS), SAMPLES)
    finally:
        gpu.call("cuEventDestroy", began)
        gpu.call("cuEventDestroy", ended)


def _fill(gpu: CudaContext, graph: Any, launches: Sequence[Launch], waits: Sequence[Sequence[int]]) -> None:
    schedule = Schedule(waits)
    nodes: list[Any] = []
    urgent = cu.CUkernelNodeAttrValue()
    _, urgent.priority = gpu.call("cuCtxGetStreamPriorityRange")
    early = cu.CUgraphEdgeData()
    early.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
    early.type = int(cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
    for position, (launch, earlier) in enumerate(zip(launches, waits, strict=True)):
        if isinstance(launch, LibraryLaunch):
            is_urgent = launch.is_urgent or schedule.is_urgent(position)
            with _captured(gpu, launch, urgent.priority if is_urgent else 0) as child:
                awaited = [nodes[other] for other in earlier]
                nodes.append(gpu.call("cuGraphAddChildGraphNode", graph, awaited, len(awaited), child))
            continue
        assert isinstance(launch, KernelLaunch)
        can_start_early = gpu.chip.capability >= 90 and compiler.awaits_earlier_kernels(launch.kernel.name)
        leader = schedule.leader(position) if can_start_early else None
        if leader is not None and not isinstance(launches[leader], KernelLaunch):  # only a kernel lets another start
            leader = None
        nodes.append(_add_node(gpu, graph, launch, [nodes[other] for other in earlier if other != leader]))
        if leader is not None:
            gpu.call("cuGraphAddDependencies", graph, [nodes[leader]], [nodes[-1]], [early], 1)
        if launch.is_cooperative:
            together = cu.CUkernelNodeAttrValue()
            together.cooperative = 1
            gpu.call(
                "cuGraphKernelNodeSetAttribute",
                nodes[-1],
                cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                together,
            )
        if schedule.is_urgent(position):
            priority = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_PRIORITY
            gpu.call("cuGraphKernelNodeSetAttribute", nodes[-1], priority, urgent)


def _add_node(gpu: CudaContext, graph: Any, launch: KernelLaunch, awaited: list[Any]) -> Any:
    gpu.context.activate()  # encoding a tensor map needs it
    arguments = launch.packed_arguments
    pointers = (ctypes.c_char_p * len(arguments))(*arguments)
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams = gpu.function(launch.kernel).address, ctypes.addressof(pointers)
    node.gridDimX, node.gridDimY, node.gridDimZ = *launch.grid, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    node.sharedMemBytes = launch.kernel.shared_bytes
    return gpu.call("cuGraphAddKernelNode", graph, awaited, len(awaited), node)
