"""Finds the images and labels of a data config's PHOTOS streams."""

from collections.abc import Sequence

from convnet.data.images.listing import LabeledImages, Listing, find_images, find_targets
from convnet.data.tables.reader import Columns
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.tasks import stated_task
from convnet.support.tasks import CLASSIFICATION


class ListingCache:
    """Reads each labeled folder or table once. `streams` are the PHOTOS streams in use, each with its layer."""

    def __init__(self, streams: Sequence[tuple[schema.DataStreamConfig, Layer]]) -> None:
        self._streams, self._found = streams, dict[tuple[str, str], Listing]()

    def of(self, config: schema.DataStreamConfig, layer: Layer) -> Listing:
        """Returns a stream's images. They have no labels if no output layer takes its classes from the same source."""
        origin = config.file_pattern
        sharing = [(config, layer), *(each for each in self._streams if each[0].file_pattern == origin)]
        config_of_labels, output = next((each for each in sharing if not each[1].is_input), (config, layer))
        image = next(filter(None, (other.image_column for other, _ in sharing)), "")
        if output.is_input:
            return LabeledImages(origin, find_images([origin], Columns(image)), [])
        inputs = (other.label_column for other, other_layer in sharing if other_layer.is_input)
        label = config_of_labels.label_column or next(filter(None, inputs), "")
        if (key := (output.name, image)) not in self._found:
            task = stated_task(output) or CLASSIFICATION
            self._found[key] = find_targets(origin, Columns(image, label), task, output.config.class_name)
        return self._found[key]
