"""Defines where a compiled program finds its batches."""

from typing import Protocol

from convnet.formats.pbtxt.layer import Layer
from cudamat.ops.augmentation import Augmentation, Mixing
from cudamat.ops.batches import Source
from cudamat.ops.boxes import ReceptiveFields
from cudamat.runtime.memory import Buffer


class Batches(Protocol):
    """Provides the data of a network's input and output layers on a device."""

    batch_size: int
    step: Buffer  # the step counter, which selects each source's batch
    # These extend the seed, so that each rank draws its own random numbers.
    noise_names: tuple[object, ...] = ()
    mixing: Mixing | None = None

    def source(self, layer: Layer) -> Source:
        raise NotImplementedError

    def augmentation(self, layer: Layer) -> Augmentation:
        return Augmentation()

    def fields_of_view(self, layer: Layer) -> ReceptiveFields | None:
        """Returns an output's receptive fields if its source holds boxes, and otherwise None."""
        return None
