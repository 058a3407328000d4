"""Reads the rows of a BOUNDING_BOX stream: each image's boxes, from which the device makes a localizer's targets."""

import numpy as np

from convnet.data.images.raw_rows import REGION_FIELDS
from convnet.data.sizes import image_size, raw_image_size
from convnet.data.tables.boxes import read_sized_boxes
from convnet.data.tables.file_lists import read_paths
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import enum_name
from convnet.support.errors import ConvnetError
from cudamat.runtime.dtypes import FLOAT32

UNSUPPORTED_TYPES = ("CROPS", "SLIDING_WINDOW", "PHOTOS", "BOUNDING_BOX")


def followed_layer(network: Network, config: schema.DataStreamConfig) -> Layer:
    """Returns the input that gets the boxes' images. If there is only one input, noise_layer_name is optional."""
    inputs = [layer for layer in network.inputs if not layer.config.tied_data]
    layer = network.layer(config.noise_layer_name) if config.noise_layer_name else inputs[0]
    if not layer.is_input or (not config.noise_layer_name and len(inputs) > 1):
        raise ConvnetError("set noise_layer_name to the input layer that gets the images of these boxes.")
    return network.data_owner(layer)


class BoxRows:
    """Holds xmin, ymin, xmax and ymax in the pixels of the stored images, unclipped. Rows are padded with zero boxes.

    `images` is the stream of `images_layer`. If that stream does not decode its rows, they are assumed to be as
    image2hdf5 makes them.
    """

    dtype = FLOAT32

    def __init__(self, config: schema.DataStreamConfig, images: schema.DataStreamConfig, images_layer: Layer) -> None:
        kind = enum_name(images, "data_type")
        unfollowed = [field for field in REGION_FIELDS if kind == "IMAGE_RAW" and getattr(images, field)]
        if unfollowed or kind in UNSUPPORTED_TYPES:
            raise ConvnetError(
                f"boxes cannot follow the {[*unfollowed, kind][0]} of {images_layer.label}; give that layer a plain "
                "IMAGE_RAW or HDF5 stream, and vary it with can_translate and can_flip."
            )
        paths = read_paths(images.file_pattern, True, Columns.of(images)) if kind == "IMAGE_RAW" else []
        boxes, sizes = read_sized_boxes(config.file_pattern, paths)
        stored = resized = np.array(image_size(images, images_layer)[::-1])
        if kind != "VIDEO_RAW":  # Video frames are stretched instead.
            raw = np.array(raw_image_size(images, images_layer)[::-1])
            resized = np.maximum(raw, sizes * raw[::-1] // sizes[:, ::-1])
        scales, offsets = (
            np.tile(np.broadcast_to(values, sizes.shape), 2).repeat(boxes.counts, axis=0)
            for values in (resized / sizes, (resized - stored) // 2)
        )
        self._corners = np.vstack([boxes.corners * scales - offsets, np.zeros(4)]).astype(np.float32)
        self._firsts, self._max_boxes = boxes.firsts, max(int(boxes.counts.max()), 1)
        self.name, self.count, self.width = f"'{config.file_pattern}'", len(sizes), 4 * self._max_boxes
        self.row_shape = [self.width]

    def read(self, rows: np.ndarray) -> np.ndarray:
        boxes = self._firsts[rows, None] + np.arange(self._max_boxes)
        return self._corners[np.where(boxes < self._firsts[rows + 1, None], boxes, -1)].reshape(len(rows), self.width)
