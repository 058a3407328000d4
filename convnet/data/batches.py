"""Where a compiled program finds its batches."""

from typing import Protocol

from convnet.formats.pbtxt.layer import Layer
from cudamat.ops.batches import Source
from cudamat.ops.boxes import FieldsOfView
from cudamat.runtime.memory import Buffer


class Batches(Protocol):
    batch_size: int
    step: Buffer  # the counter that the sources follow
    noise_names: tuple[object, ...] = ()  # what tells this process's random numbers from those of the others

    def source(self, layer: Layer) -> Source:
        raise NotImplementedError

    def fields_of_view(self, layer: Layer) -> FieldsOfView | None:
        """Only where the source of an output has boxes."""
        return None
