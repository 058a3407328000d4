"""Caches texture objects over float buffers, and decides when a kernel can read through them."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from cudamat.runtime.cuda_context import CudaContext, destroy_with
from cudamat.runtime.driver import cu
from cudamat.runtime.memory import Buffer

MAX_CACHED = 256


class Texture:
    """Reads `nbytes` at `address` as floats. It is destroyed with its last reference, once queued work is done."""

    def __init__(self, gpu: CudaContext, address: int, nbytes: int) -> None:
        resource, reading = cu.CUDA_RESOURCE_DESC(), cu.CUDA_TEXTURE_DESC()
        resource.resType = cu.CUresourcetype.CU_RESOURCE_TYPE_LINEAR
        linear = resource.res.linear
        linear.devPtr, linear.sizeInBytes, linear.numChannels = address, nbytes, 1
        linear.format = cu.CUarray_format.CU_AD_FORMAT_FLOAT
        self.handle = int(gpu.call("cuTexObjectCreate", resource, reading, None))
        destroy_with(self, _destroy, gpu, self.handle)


def _destroy(gpu: CudaContext, handle: int) -> None:
    gpu.synchronize()
    gpu.call("cuTexObjectDestroy", handle)


class Textures:
    """Caches a GPU's recent textures. A texture is only an address range, so it stays valid when its block is reused.

    `largest` is the maximum number of bytes that the device lets a texture span.
    """

    def __init__(self, gpu: CudaContext, largest: int, alignment: int) -> None:
        self._gpu, self.largest, self._alignment = gpu, largest, alignment
        self._cached: OrderedDict[tuple[int, int, int], Texture] = OrderedDict()
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._cached)

    def over(self, buffers: Sequence[Buffer], limit: int) -> list[Texture] | None:
        """Returns a texture for each buffer, or None if any buffer is too large or is misaligned."""
        if all(0 < b.nbytes <= min(limit, self.largest) and b.address % self._alignment == 0 for b in buffers):
            return [self._get(buffer) for buffer in buffers]
        return None

    def _get(self, buffer: Buffer) -> Texture:
        key = buffer.memory.address, buffer.offset, buffer.nbytes
        with self._lock:
            texture = self._cached.pop(key, None) or Texture(self._gpu, buffer.address, buffer.nbytes)
            self._cached[key] = texture
            if len(self._cached) > MAX_CACHED:
                self._cached.popitem(last=False)
        return texture

    def forget(self, block: int) -> None:
        """Drops the textures within the block that starts at this address."""
        with self._lock:
            for key in list(self._cached):
                if key[0] == block:
                    self._cached.pop(key, None)
