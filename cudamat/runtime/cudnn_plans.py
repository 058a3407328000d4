"""Finds cuDNN's execution plans for a graph of operations, and runs them."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Collection, Iterator, Sequence

from cudamat.runtime.cudnn import CudnnError, Descriptor, call
from cudamat.runtime.cudnn_names import Behavior, Heuristic, Kind, Numerical
from cudamat.runtime.dtypes import UINT8
from cudamat.runtime.errors import DeviceError, OutOfMemoryError
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.launch import LibraryLaunch
from cudamat.runtime.memory import Buffer
from cudamat.runtime.program import Program


class Handle:
    """Holds cuDNN's handle for one GPU.

    It is used only under the GPU's capture lock, which excludes other threads and stream captures.
    """

    def __init__(self, gpu: CudaGpu) -> None:
        self.gpu, created = gpu, ctypes.c_void_p()
        gpu.pool.release()  # cuDNN allocates its own memory, and cannot take it from the pool.
        with self.locked():
            call("cudnnCreate", ctypes.pointer(created))
            self.address = created.value
            call("cudnnSetStream", self.address, gpu.stream)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self.gpu.capture_lock, self.gpu.context:
            yield

    def describe(self, kind: Kind, **attributes: object) -> Descriptor:
        """Returns a descriptor that depends on the GPU."""
        with self.locked():
            if kind in (Kind.OPERATIONGRAPH, Kind.EXECUTION_PLAN):
                return Descriptor(kind, handle=self.address, **attributes)
            return Descriptor(kind, **attributes)


@functools.cache
def handle_for(gpu: CudaGpu) -> Handle:
    return Handle(gpu)


class Plan:
    """Holds an execution plan. Its operands are the tensors with unique ids 1, 2 and so on; the last is the output."""

    def __init__(self, handle: Handle, config: Descriptor, name: str) -> None:
        self._handle, self.__name__ = handle, name
        self._plan = handle.describe(Kind.EXECUTION_PLAN, engine_config=config)
        self.workspace_bytes = self._plan.number("workspace_size")

    def launch(self, operands: Sequence[Buffer]) -> LibraryLaunch:
        """Returns a launch with a workspace of its own, since launches may run concurrently."""
        workspace = self._handle.gpu.temporary((self.workspace_bytes,), UINT8) if self.workspace_bytes else None
        return LibraryLaunch(self, (workspace, *operands), [operands[-1], workspace])

    def __call__(self, stream: int, workspace: Buffer | None, *operands: Buffer) -> None:
        handle, ids = self._handle, [*range(1, len(operands) + 1)]
        if workspace:
            workspace.memory.allocate()  # If no memory plan has placed it, it must be allocated outside the lock.
        with handle.locked():
            pointers = Descriptor(Kind.VARIANT_PACK, data_pointers=operands, unique_ids=ids, workspace=workspace)
            call("cudnnSetStream", handle.address, stream)
            try:
                call("cudnnBackendExecute", handle.address, self._plan.address, pointers.address)
            finally:  # A capture's stream is destroyed soon afterward.
                call("cudnnSetStream", handle.address, handle.gpu.stream)

    def warm_up(self, sizes: Sequence[int]) -> None:
        """Runs on zeros of `sizes` bytes: directly, so that cuDNN loads what it needs, and then in a graph."""
        gpu = self._handle.gpu
        launch = self.launch([gpu.zeros((size,), UINT8) for size in sizes])
        launch.play(gpu.stream)
        program = Program([launch])
        program()
        gpu.synchronize()


class Search:
    """Finds a graph's working plans, in cuDNN's order of preference. Each is built on first request.

    `sizes` are the operands' sizes in bytes. It skips engines that have an `unwanted` note or need run-time
    compilation.
    """

    def __init__(
        self,
        handle: Handle,
        operations: Sequence[Descriptor],
        name: str,
        sizes: Sequence[int],
        unwanted: Collection[Numerical],
        max_workspace: int,
    ) -> None:
        self._handle, self._name, self._sizes = handle, name, sizes
        self._unwanted, self._max_workspace = set(unwanted), max_workspace
        self._found: list[Plan] = []
        # This is not the handle's lock, which the pool takes while it holds a lock of its own.
        self._lock = threading.Lock()
        self._configs = self._suggestions(operations)
        self.problem = "none of its engines suits"  # The reason that the last plan was rejected.

    def plan(self, rank: int) -> Plan | None:
        with self._lock:
            while len(self._found) <= rank and (config := next(self._configs, None)):
                try:
                    self._consider(config)
                except (DeviceError, OutOfMemoryError) as error:
                    self.problem = str(error).rstrip(".")
        return self._found[rank] if rank < len(self._found) else None

    def _suggestions(self, operations: Sequence[Descriptor]) -> Iterator[Descriptor]:
        """Yields engine configs. The fallback heuristic is slow to query and to run, so it is the last resort."""
        for mode in Heuristic:
            try:
                graph = self._handle.describe(Kind.OPERATIONGRAPH, ops=operations)
                heuristic = self._handle.describe(Kind.ENGINEHEUR, operation_graph=graph, mode=mode)
                with self._handle.locked():
                    configs = heuristic.descriptors("results", Kind.ENGINECFG, heuristic.count("results"))
                yield from configs
            except CudnnError as error:
                self.problem = str(error)
            if self._found:
                return

    def _consider(self, config: Descriptor) -> None:
        with self._handle.locked():
            (engine,) = config.descriptors("engine", Kind.ENGINE)
            if self._unwanted.intersection(engine.numbers("numerical_note")):
                return
            if Behavior.RUNTIME_COMPILATION in engine.numbers("behavior_note"):
                return
            plan = Plan(self._handle, config, self._name)
        if plan.workspace_bytes <= self._max_workspace:
            plan.warm_up(self._sizes)
            self._handle.gpu.pool.release()  # Nothing else is likely to need blocks of those sizes.
            self._found.append(plan)
