"""Describes a launch once for both back ends: a kernel on a GPU, and the loop of the same name on the CPU."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cudamat.cpu import loops
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import THREADS, ceil_div, pixels_of, vector_width
from cudamat.runtime import work
from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.kernel import Constant, specialize
from cudamat.runtime.launch import HostLaunch, KernelLaunch, Launch
from cudamat.runtime.memory import Buffer, Memory
from cudamat.runtime.relocation import arena_bytes, memories_of, relocated

WARP_SIZE, VECTORS_PER_THREAD = 32, 4


class Rows(NamedTuple):
    """Describes a kernel that reduces a `number` of rows of `vectors` vectors each. See `kernels/common/rows.cuh`."""

    number: int
    vectors: int

    @property
    def threads(self) -> int:
        """Returns how many threads share a row: a power of two, up to a block."""
        return min(1 << (ceil_div(self.vectors, VECTORS_PER_THREAD) - 1).bit_length(), THREADS)


def image_launch(
    name: str,
    buffers: Sequence[Buffer | None],
    out: Buffer,
    epilogue: Epilogue,
    constants: Mapping[str, Constant],
    rows: Rows | None = None,
    also_writes: Sequence[Buffer | None] = (),
) -> Launch:
    """Returns a launch of the kernel or loop `name`, which takes `buffers` and writes `out` through `epilogue`.

    Both get `constants`. A kernel also gets the epilogue's constants, the first buffer's type `In`, the `PIXELS` of
    `out`, and the vector width `V`; `constants` may override those. The kernel has a thread for each vector of `out`,
    or a group of threads for each of `rows`. `also_writes` lists those of `buffers` that the launch changes.
    """
    epilogue.check(name, out)
    writes = [out, *also_writes]
    if not out.device.is_gpu:
        numbers = {key: float(value) for key, value in constants.items() if isinstance(value, int | float | np.generic)}
        return HostLaunch(loops.RegisteredLoop(name, numbers), (tuple(buffers), out, epilogue), writes)
    first = buffers[0] or out
    vector = constants.get("V", vector_width(out, first))
    assert isinstance(vector, int)
    rows = rows or Rows(out.length // vector, 1)
    threads = rows.threads if rows.threads > WARP_SIZE else THREADS  # A row that spans warps has a block to itself.
    defaults = {"In": first.dtype, "PIXELS": pixels_of(out), "V": vector, **epilogue.constants(out)}
    layout = {"ROWS": rows.number, "ROW_THREADS": rows.threads, "THREADS": threads}
    kernel = specialize(name, **{**defaults, **layout, **constants})
    blocks = ceil_div(rows.number * rows.threads, threads)
    return KernelLaunch(kernel, blocks, threads, (*buffers, epilogue.argument(out)), writes)


def submit_kernels(launches: Sequence[Launch]) -> None:
    """Runs kernel launches once, in order among the matrix ops. Their temporaries have memory only for this run."""
    gpu, temporaries = launches[0].device, [memory for memory in memories_of(launches) if not memory.address]
    assert isinstance(gpu, CudaGpu)

    def queue(launch: KernelLaunch, function: int, arguments: list[bytes], stream: int) -> None:
        pointers = (ctypes.c_char_p * len(arguments))(*arguments)
        sizes = *launch.grid, 1, launch.threads, 1, 1, launch.kernel.shared_bytes
        gpu.call("cuLaunchKernel", function, *sizes, stream, ctypes.addressof(pointers), 0)

    for launch in relocated(launches, temporaries, Memory(gpu.pool, arena_bytes(temporaries))):
        assert isinstance(launch, KernelLaunch)
        with gpu.context:  # Encoding a tensor map needs the context.
            arguments = launch.packed_arguments
        work.submit_call(gpu, functools.partial(queue, launch, gpu.function(launch.kernel).address, arguments))
