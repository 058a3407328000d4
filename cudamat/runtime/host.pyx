"""Provides the CPU as a device."""

from libc.string cimport memmove, memset

import os
import timeit
from pathlib import Path

import numpy as np

from cudamat.runtime.memory import Device

ALIGNMENT = 64
CACHE_LIMIT = 256 << 20  # The rest of the program shares this memory, and cannot take it from the pool.


def _number_after(key, path):
    words = Path(path).read_text().split()
    return int(words[words.index(key) + 1])


def _free_swap():
    try:
        return _number_after("SwapFree:", "/proc/meminfo") << 10
    except (OSError, ValueError):
        return 1 << 60


class Cpu(Device):
    def __init__(self):
        super().__init__(False, CACHE_LIMIT)
        self._blocks = {}

    def __str__(self):
        return "cpu"

    def reserve(self, nbytes):
        if nbytes > CACHE_LIMIT and nbytes > self.free_bytes() + _free_swap():
            return 0  # The system would overcommit, and then kill the process for using the memory.
        try:
            block = np.empty(nbytes + ALIGNMENT, np.uint8)
        except MemoryError:
            return 0
        address = -(-block.ctypes.data // ALIGNMENT) * ALIGNMENT
        self._blocks[address] = block
        return address

    def release(self, address):
        del self._blocks[address]

    def free_bytes(self):
        try:
            available = _number_after("MemAvailable:", "/proc/meminfo") << 10
        except (OSError, ValueError):
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 4 << 30
        try:  # A container may allow less than the machine has.
            limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
            return min(available, max(limit - _number_after("anon", "/sys/fs/cgroup/memory.stat"), 0))
        except (OSError, ValueError):
            return available

    def clear(self, size_t address, size_t nbytes):
        memset(<void*>address, 0, nbytes)

    def copy_in(self, size_t address, array):
        memmove(<void*>address, <void*><size_t>array.ctypes.data, array.nbytes)

    def copy_out(self, array, size_t address):
        memmove(<void*><size_t>array.ctypes.data, <void*>address, array.nbytes)

    def copy_within(self, size_t to, size_t source, size_t nbytes):
        memmove(<void*>to, <void*>source, nbytes)

    def synchronize(self):
        """Does nothing, since CPU ops finish before they return."""

    synchronize_all_streams = synchronize

    def time_launches(self, launches):
        return min(timeit.repeat(lambda: [launch() for launch in launches], number=1, repeat=2))
