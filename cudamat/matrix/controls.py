"""Settings that the originals lack: the memory pool, textures and TF32."""

import operator
import sys
from typing import Any, NamedTuple

from cudamat.matrix import storage
from cudamat.ops import local_norm, matrices


class MemoryStats(NamedTuple):
    """Sizes are in bytes."""

    used: int
    cached: int  # freed, and kept for reuse
    peak: int  # the most that was ever used
    limit: int | None
    free: int  # on the device, outside the pool
    staging: int  # page-locked host memory, for transfers
    reservations: int  # how many blocks came from the system
    reuses: int  # and how many from the cache
    textures: int  # how many texture objects are cached


def memory_stats() -> MemoryStats:
    """Of the current device's pool."""
    device: Any = storage.use_device()
    pool, limit = device.pool, device.pool.limit if device.pool.limit < sys.maxsize else None
    staging, textures = (device.staging.nbytes, len(device.textures)) if device.is_gpu else (0, 0)
    free = device.free_bytes()
    return MemoryStats(
        pool.used, pool.cached, pool.peak, limit, free, staging, pool.reservations, pool.reuses, textures
    )


def set_memory_limit(nbytes: int | None) -> None:
    """The most that the current device's pool may hold, used and cached together. None lifts the limit."""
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
    """Normalisations read inputs of up to this size through textures. 0 means never; None, the device's own limit."""
    local_norm.texture_limit = _limit_of(nbytes)


def get_texture_limit() -> int:
    """The limit in force on the current device, in bytes. The CPU has no textures."""
    device: Any = storage.use_device()
    return min(local_norm.texture_limit, device.textures.largest) if device.is_gpu else 0


def set_tf32(enabled: bool) -> bool:
    """Lets products and convolutions on a GPU round their factors to 10 bits. Returns the setting as it was."""
    return matrices.allow_tf32(enabled)


def _limit_of(nbytes: int | None) -> int:
    if nbytes is not None and operator.index(nbytes) < 0:
        raise ValueError(f"A limit is a number of bytes or None, and cannot be {nbytes}.")
    return sys.maxsize if nbytes is None else min(int(nbytes), sys.maxsize)
