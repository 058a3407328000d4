"""Where a compiled program finds its batches."""

from typing import Protocol

from convnet.layer import Layer
from cudamat.ops.batches import Source
from cudamat.runtime.memory import Buffer


class Batches(Protocol):
    batch_size: int
    step: Buffer  # the counter that the sources follow

    def source(self, layer: Layer) -> Source: ...
