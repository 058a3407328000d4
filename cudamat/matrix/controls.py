"""Controls what upstream cudamat and Toronto's fork lack: the memory pool, textures and TF32."""

import operator
import sys
from typing import Any, NamedTuple

from cudamat.matrix import storage
from cudamat.ops import local_norm, matrices


class MemoryStats(NamedTuple):
    """Holds the statistics of a memory pool. Sizes are in bytes."""

    used: int
    cached: int  # Freed, and kept for reuse.
    peak: int  # The maximum that was ever used.
    limit: int | None
    free: int  # Free on the device, outside the pool.
    staging: int  # Pinned host memory, for transfers.
    reservations: int  # The number of blocks that came from the system.
    reuses: int  # The number of blocks that came from the cache.
    textures: int  # The number of cached texture objects.


def memory_stats() -> MemoryStats:
    """Returns the statistics of the current device's memory pool, as a named tuple.

    `used`, `cached` (freed, and kept for reuse), `peak`, `limit`, `free` (outside the pool) and `staging` are bytes.
    Staging is the page-locked host memory through which transfers of 16 MiB or more go: six buffers of 2 MiB, each with
    a thread. `reservations` counts the blocks that came from the system, `reuses` those that came from the cache, and
    `textures` the cached texture objects.
    """
    device: Any = storage.use_device()
    pool, limit = device.pool, device.pool.limit if device.pool.limit < sys.maxsize else None
    staging, textures = (device.staging.nbytes, len(device.textures)) if device.is_gpu else (0, 0)
    free = device.free_bytes()
    return MemoryStats(
        pool.used, pool.cached, pool.peak, limit, free, staging, pool.reservations, pool.reuses, textures
    )


def set_memory_limit(nbytes: int | None) -> None:
    """Limits the bytes that the current device's pool may hold, used and cached together. None removes the limit.

    cuBLAS's workspace of 32 MiB is not counted.
    """
    pool = storage.use_device().pool
    pool.limit = _limit_of(nbytes)
    if pool.used + pool.cached > pool.limit:
        pool.release()


def release_memory() -> None:
    """Returns the current device's cached blocks and staging buffers to the system."""
    device: Any = storage.use_device()
    device.pool.release()
    if device.is_gpu:
        device.staging.release()


def set_texture_limit(nbytes: int | None) -> None:
    """Makes response and contrast norm read inputs of up to this many bytes through texture objects.

    0 means never, and None restores the device's own limit, which is 4 GiB on an H100. Larger inputs, and views that
    are not aligned as textures require, are read through plain pointers, with the same results. Textures are the
    default because they gain more where they win than they lose elsewhere.
    """
    local_norm.texture_limit = _limit_of(nbytes)


def get_texture_limit() -> int:
    """Returns the limit in force on the current device, in bytes. The CPU has no textures."""
    device: Any = storage.use_device()
    return min(local_norm.texture_limit, device.textures.largest) if device.is_gpu else 0


def set_tf32(enabled: bool) -> bool:
    """Lets matmuls and convolutions on a GPU round their inputs to 10 mantissa bits. Returns the previous setting."""
    return matrices.allow_tf32(enabled)


def _limit_of(nbytes: int | None) -> int:
    if nbytes is not None and operator.index(nbytes) < 0:
        raise ValueError(f"A limit is a number of bytes or None, and cannot be {nbytes}.")
    return sys.maxsize if nbytes is None else min(int(nbytes), sys.maxsize)
