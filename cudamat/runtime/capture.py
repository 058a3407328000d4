"""Captures launches as one CUDA graph, whose branches are the launches that do not depend on each other."""

import weakref
from collections.abc import Sequence

from cudamat.runtime.dependencies import dependencies
from cudamat.runtime.driver import cu
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import Launch


class CapturedGraph:
    """Calling it queues the whole graph on the device's stream. Its launches' kernels must be loaded."""

    def __init__(self, gpu: CudaGpu, launches: Sequence[Launch]) -> None:
        self._gpu = gpu
        graph = _capture(gpu, launches)
        try:
            self._executable = gpu.call("cuGraphInstantiate", graph, 0)
        finally:
            gpu.call("cuGraphDestroy", graph)
        weakref.finalize(self, gpu.call, "cuGraphExecDestroy", self._executable).atexit = False

    def __call__(self) -> None:
        self._gpu.call("cuGraphLaunch", self._executable, self._gpu.stream)


def _capture(gpu: CudaGpu, launches: Sequence[Launch]) -> object:
    waits = dependencies(launches)
    lanes = _assign_lanes(waits)
    origin, *streams = (
        gpu.call("cuStreamCreate", cu.CUstream_flags.CU_STREAM_NON_BLOCKING) for _ in range(max(lanes) + 2)
    )
    begun, *done = (gpu.call("cuEventCreate", cu.CUevent_flags.CU_EVENT_DISABLE_TIMING) for _ in range(len(lanes) + 1))
    gpu.call("cuStreamBeginCapture", origin, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        gpu.call("cuEventRecord", begun, origin)
        for launch, lane, earlier, event in zip(launches, lanes, waits, done, strict=True):
            for awaited in [done[position] for position in earlier if lanes[position] != lane] if earlier else [begun]:
                gpu.call("cuStreamWaitEvent", streams[lane], awaited, 0)
            launch(int(streams[lane]))
            gpu.call("cuEventRecord", event, streams[lane])
        for last in dict(zip(lanes, done, strict=True)).values():
            gpu.call("cuStreamWaitEvent", origin, last, 0)
        return gpu.call("cuStreamEndCapture", origin)
    except BaseException:
        cu.cuStreamEndCapture(origin)  # its status would only hide the first error
        raise
    finally:
        for event in (begun, *done):
            gpu.call("cuEventDestroy", event)
        for stream in (origin, *streams):
            gpu.call("cuStreamDestroy", stream)


def _assign_lanes(waits: Sequence[Sequence[int]]) -> list[int]:
    """A stream for each launch, such that following the stream's order adds no wait of its own."""
    lanes: list[int] = []
    tails: list[int] = []
    for position, earlier in enumerate(waits):
        lane = next((lanes[other] for other in earlier if tails[lanes[other]] == other), len(tails))
        tails[lane : lane + 1] = [position]
        lanes.append(lane)
    return lanes
