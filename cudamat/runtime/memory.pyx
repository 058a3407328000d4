"""Manages device memory: the pool, its blocks, and the typed buffer that matrices and networks share."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident

import gc
import sys
import threading

import numpy as np

from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.errors import OutOfMemoryError, ShapeError

cdef dict TAPES = {}  # The tape that each thread is recording. See work.pyx.


@cython.no_gc_clear
cdef class Pool:
    """Caches freed blocks by size class, and reuses them without synchronizing the device.

    That is safe because one stream orders all of a device's work, so the last user of a freed block runs before the
    next. Only a block that was lent to another library waits for all streams first. `used` and `cached` together stay
    within `limit`. `source` provides the methods of a `Device` that the pool calls.
    """

    def __init__(self, source, size_t cache_limit):
        self.source, self.cache_limit, self.limit, self.cache, self.lent = source, cache_limit, sys.maxsize, {}, []
        self.releasing = threading.RLock()  # A thread that is short of memory waits for another thread's release.

    cdef size_t block_size(self, size_t nbytes) noexcept:
        """Rounds up by at most an eighth, or by 2 MiB. With `exact`, no slack can hide an overrun from a sanitizer."""
        cdef size_t step = 512
        if self.exact:
            return max(nbytes, <size_t>1)
        while step * 16 < nbytes and step < (2 << 20):
            step *= 2
        return max((nbytes + step - 1) // step * step, step)

    cdef size_t take(self, size_t size) except 0:
        if self.lent:
            self.reclaim()
        cdef list blocks = self.cache.get(size)
        cdef size_t address
        if blocks:
            address = blocks.pop()
            self.cached, self.used, self.reuses = self.cached - size, self.used + size, self.reuses + 1
        else:
            address = self.reserve(size)
        if not address:
            self.release()
            address = self.reserve(size)
        if not address:
            gc.collect()
            self.release()
            address = self.reserve(size)
        if not address:
            free, allowed = self.source.free_bytes(), self.limit - min(self.used, self.limit)
            within = f" within the limit of {self.limit:,}" if allowed < free else ""
            raise OutOfMemoryError(
                f"Out of memory on {self.source}: {size:,} bytes wanted, {min(free, allowed):,} free{within}, "
                f"{self.used:,} in use by this process."
            )
        self.peak = max(self.peak, self.used)
        return address

    cdef size_t reserve(self, size_t size) except? 0:
        cdef size_t address = 0
        if self.used + self.cached + size > self.limit:
            return 0
        self.used += size  # This comes first, because other threads run while the source allocates.
        try:
            address = self.source.reserve(size)
        finally:
            if address:
                self.reservations += 1
            else:
                self.used -= size
        return address

    cdef give(self, size_t address, size_t size, bint was_lent):
        if isinstance(self.source, Device) and (<Device>self.source).backlog is not None:
            (<Device>self.source).backlog.forget(address, size)
        self.used -= size
        if self.cached + size > self.cache_limit or self.used + self.cached + size > self.limit:
            self.source.release(address)
            return
        self.cached += size
        if was_lent:
            self.lent.append((address, size))
        else:
            self.cache.setdefault(size, []).append(address)

    cdef reclaim(self):
        """Makes the freed blocks that were lent reusable, once all streams are idle."""
        with self.releasing:
            lent, self.lent = self.lent, []
            self.source.synchronize_all_streams()
            for address, size in lent:
                self.cache.setdefault(size, []).append(address)

    def release(self):
        """Returns every cached block to the system."""
        with self.releasing:
            if self.lent:
                self.reclaim()
            cache, self.cache = self.cache, {}
            for size, blocks in cache.items():
                for address in blocks:
                    self.cached -= size
                    self.source.release(address)


@cython.no_gc_clear
cdef class Memory:
    """Stands for `nbytes` on a device. It has no address until it is allocated, or placed in an arena."""

    def __init__(self, Pool pool, size_t nbytes):
        self.pool, self.nbytes = pool, nbytes

    cpdef allocate(self):
        if not self.address:
            size = self.pool.block_size(self.nbytes)
            self.address = self.pool.take(size)
            self.block = size
            if TAPES and PyThread_get_thread_ident() in TAPES:
                TAPES[PyThread_get_thread_ident()].adopt(self)

    def place(self, Memory arena, size_t offset):
        if self.address or offset + self.nbytes > arena.nbytes:
            raise ValueError("This memory is placed already, or does not fit the arena.")
        arena.allocate()
        self.owner, self.address = arena, arena.address + offset

    def borrow(self, size_t address, owner):
        """Points at another library's memory, which stays valid while `owner` lives."""
        self.owner, self.address, self.is_lent = owner, address, True

    def __dealloc__(self):
        if self.block:
            self.pool.give(self.address, self.block, self.is_lent)


cdef class Backlog:
    """Holds `count` submitted ops, which are deferred so that they can share a launch."""

    cdef flush(self):
        if self.count:
            self.launch()

    cdef launch(self):
        raise NotImplementedError

    cdef void forget(self, size_t address, size_t nbytes) noexcept:
        """Notes that only the deferred ops can still read this memory, so their results need not reach it."""


@cython.no_gc_clear
cdef class Device:
    """Holds what every back end has in common. Subclasses supply the methods listed in `memory.pyi`."""

    def __init__(self, bint is_gpu, size_t cache_limit):
        self.is_gpu, self.pool, self.matrix_kernels, self.tapes = is_gpu, Pool(self, cache_limit), {}, TAPES

    cpdef flush(self):
        """Launches the deferred ops. Call it before queuing anything else on the stream, or waiting for the stream."""
        if self.backlog is not None:
            self.backlog.flush()

    def temporary(self, shape, dtype, pitch=None):
        """Returns a buffer whose memory is assigned later: by a `Program`'s memory plan, or else on first use."""
        return Buffer(self, shape, dtype, pitch)

    def empty(self, shape, dtype, pitch=None):
        cdef Buffer buffer = Buffer(self, shape, dtype, pitch)
        buffer.memory.allocate()
        return buffer

    cdef Buffer floats(self, long long count):
        """Returns `empty((count,), FLOAT32)` several times as fast, without checking `count`."""
        cdef Memory memory = Memory.__new__(Memory)
        memory.pool, memory.nbytes = self.pool, count * sizeof(float)
        memory.allocate()
        return floats_in(self, memory, 0, count)

    def zeros(self, shape, dtype, pitch=None):
        buffer = self.empty(shape, dtype, pitch)
        buffer.zero()
        return buffer

    def array(self, values, dtype, pitch=None):
        buffer = self.empty(np.shape(values), dtype, pitch)
        buffer.upload(values)
        return buffer


cdef Buffer floats_in(Device device, Memory memory, size_t offset, long long count):
    """Returns a flat buffer of floats in the memory, without checking that they fit."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.device, buffer.shape, buffer.dtype, buffer.memory, buffer.offset = device, (count,), FLOAT32, memory, offset
    buffer.pitch = buffer.length = count
    buffer.nbytes = count * sizeof(float)
    return buffer


cdef class Buffer:
    """Holds a row-major array on a device, whose last axis is padded to `pitch`. `length` includes the padding."""

    def __init__(self, Device device, shape, dtype, pitch=None, Memory memory=None, size_t offset=0):
        self.device, self.shape, self.dtype, self.offset = device, tuple(shape), dtype, offset
        length = self.shape[-1] if pitch is None else pitch
        if min(self.shape) < 0 or length < self.shape[-1]:
            raise ShapeError(f"No buffer has shape {self.shape} and pitch {length}.")
        row = length
        for size in self.shape[:-1]:
            length *= int(size)
        if length >> 56:
            raise OutOfMemoryError(f"Out of memory on {device}: a buffer of shape {self.shape} is too large.")
        self.pitch, self.length, self.nbytes = row, length, length * dtype.itemsize
        self.memory = Memory(device.pool, self.nbytes) if memory is None else memory
        if offset + self.nbytes > self.memory.nbytes:
            raise ShapeError(f"A view of {self.nbytes} bytes at {offset} leaves its {self.memory.nbytes} bytes.")

    def __repr__(self):
        return f"{self.dtype}{list(self.shape)}"

    cdef void* pointer(self) except NULL:
        if not self.memory.address:
            self.memory.allocate()
        if self.device.tapes and PyThread_get_thread_ident() in self.device.tapes:
            self.device.tapes[PyThread_get_thread_ident()].kept.add(self.memory)
        return <void*>(self.memory.address + self.offset)

    cpdef refresh(self):
        """Copies in the elements that the buffer stands in for, if any. Call it before an op reads or writes it."""
        if self.memory.origin is not None:
            self.memory.origin.gather(self)

    cpdef write_back(self):
        """Copies the buffer to the elements that it stands in for, if any. Call it after an op has written it."""
        if self.memory.origin is not None:
            self.memory.origin.scatter(self)

    def unshared(self):
        """Returns a buffer for the same elements, whose memory no other buffer's `refresh` can overwrite.

        Write to that buffer if anything, such as another thread, may run between the write and `write_back`.
        """
        if self.memory.origin is None:
            return self
        return floats_in(self.device, self.memory.origin.new_mirror(), self.offset, self.length)

    @property
    def address(self):
        return <size_t>self.pointer()

    def view(self, shape, pitch=None, start=0):
        """Returns a view of the same memory with another shape, from element `start` on."""
        return Buffer(self.device, shape, self.dtype, pitch, self.memory, self.offset + start * self.dtype.itemsize)

    def lend(self):
        """Returns the address, for another library that may use it on any stream."""
        if self.memory.origin is not None:
            raise BufferError("This slice is not contiguous, so its memory cannot be shared. Share its copy() instead.")
        self.memory.is_lent = True
        self.device.flush()
        return self.address

    def zero(self):
        if self.nbytes:
            self.device.clear(self.address, self.nbytes)

    def upload(self, values):
        """Copies `values` in after the queued work, and zeroes the padding. The caller may change them on return."""
        if np.shape(values) != self.shape:
            raise ShapeError(f"Cannot upload an array of shape {np.shape(values)} into {self}.")
        stored = self.dtype.encode(values)
        if self.pitch != self.shape[-1]:
            padded = np.zeros((*self.shape[:-1], self.pitch), stored.dtype)
            padded[..., :self.shape[-1]] = stored
            stored = padded
        if self.nbytes:
            self.device.copy_in(self.address, np.ascontiguousarray(stored))

    def download(self):
        """Waits for the work queued so far and returns a copy, without the padding."""
        stored = np.empty((*self.shape[:-1], self.pitch), self.dtype.storage)
        self.refresh()
        if self.nbytes:
            self.device.copy_out(stored, self.address)
        return self.dtype.decode(stored[..., :self.shape[-1]])
