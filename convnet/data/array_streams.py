"""Opens the streams that read a program's arrays."""

from convnet.data.arrays import ArrayRows, Arrays, numbered
from convnet.data.images.listing import LabeledImages
from convnet.data.images.rows import ImageRows, MemoryImageRows, class_rows
from convnet.data.rows import Rows
from convnet.data.streams.recording import record_defaults
from convnet.data.targets import from_array, target_rows
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.tasks import stated_task
from convnet.support.tasks import CLASSIFICATION


def array_rows(
    config: schema.DataStreamConfig, arrays: Arrays, layer: Layer, seed: int, is_for_training: bool, may_skip: bool
) -> Rows:
    if not layer.is_input:
        return _output_rows(arrays, layer, is_for_training)
    if not arrays.are_decoded_for(layer):
        return ArrayRows(arrays, layer)
    if is_for_training:
        record_defaults(layer)
    if paths := arrays.paths:
        return ImageRows(config, LabeledImages(arrays.name, paths, []), layer, seed, may_skip)
    return MemoryImageRows(config, arrays, layer, seed, may_skip)


def _output_rows(arrays: Arrays, layer: Layer, is_for_training: bool) -> Rows:
    targets = from_array(f"the targets of {arrays.name}", arrays.targets, stated_task(layer) or CLASSIFICATION)
    if targets.task != CLASSIFICATION:
        return target_rows(targets, layer, is_for_training)
    known = layer.config.class_name
    names = known if targets.are_positions and len({*known}) == targets.outputs else targets.names
    labels = [names[index] for index in targets.values[:, 0]]
    images = LabeledImages(targets.origin, arrays.paths or numbered(len(labels)), labels)
    return class_rows(images, layer, is_for_training)
