"""Holds one batch of one input on a device."""

import numpy as np

from convnet.data.batches import Batches
from convnet.data.device.rows import DeviceRows
from convnet.formats.pbtxt.layer import Layer
from cudamat.ops.batches import Cropping, Source
from cudamat.runtime.dtypes import FLOAT32, INT32, INT64, UINT8
from cudamat.runtime.memory import Device


class Slots(Batches):
    """Holds a batch of floats or, given the mean and standard deviation as `statistics`, of an image's bytes."""

    def __init__(
        self, device: Device, layer: Layer, batch_size: int, statistics: tuple[np.ndarray, np.ndarray] | None = None
    ) -> None:
        height, width, channels = layer.row if layer.config.one_hot else layer.shape
        self.batch_size, self.step = batch_size, device.zeros((1,), INT64)
        self._source = Source(
            device.zeros((batch_size, height * width * channels), UINT8 if statistics else FLOAT32),
            device.array(np.arange(batch_size)[None], INT32),
            self.step,
            Cropping(channels, height, width, height, width),
            *(device.array(values, FLOAT32) for values in statistics or ()),  # type: ignore[arg-type]
        )

    def source(self, layer: Layer) -> Source:
        return self._source

    def fill(self, rows: np.ndarray | DeviceRows) -> None:
        """Copies rows ordered [channel][y][x] to the start of the batch. The other rows keep their values."""
        if isinstance(rows, np.ndarray):
            self._source.rows.view(rows.shape).upload(rows)
        else:
            own = self._source.rows.view(rows.buffer.shape)
            own.device.copy_within(own.address, rows.buffer.address, own.nbytes)
