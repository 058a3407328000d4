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
    """Returns the statistics of the current device's pool."""
    device: Any = storage.use_device()
    pool, limit = device.pool, device.pool.limit if device.pool.limit < sys.maxsize else None
    staging, textures = (device.staging.nbytes, len(device.textures)) if device.is_gpu else (0, 0)
    free = device.free_bytes()
    return MemoryStats(
        pool.used, pool.cached, pool.peak, limit, free, staging, pool.reservations, pool.reuses, textures
    )


def set_memory_limit(nbytes: int | None) -> None:
    """Limits what the current device's pool may hold, used and cached together. None removes the limit."""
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
    """Makes normalizations read inputs up to this size through textures. 0 means never; None, the device's limit."""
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
