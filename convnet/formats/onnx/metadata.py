"""Reads and writes the ONNX metadata on preprocessing and outputs. It also reads the keys of Ultralytics."""

import ast
import contextlib
import copy
import json
from collections.abc import Iterable, Mapping

from google.protobuf import text_format

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import REGRESSION_LOSSES, is_regression
from convnet.formats.pbtxt.layer import Layer, are_mask_values
from convnet.formats.pbtxt.preprocessing import states_scale
from convnet.formats.pbtxt.schema import enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError

PREPROCESSING_KEY = "convnet.preprocessing"  # A Preprocessing message, as protobuf text.
CLASS_NAMES_KEY = "convnet.class_names"  # A JSON list.
LOSS_KEY = "convnet.loss_function"  # Only a regression has it.
ACTIVATION_KEY = "convnet.activation"  # Only a segmentation has it.
MASK_VALUES_KEY = "convnet.mask_values"  # A segmentation's mask_value fields, separated by commas.
MAX_NAMES_LENGTH = 1 << 20  # Python's parser needs hundreds of bytes for each character.


def metadata_of(first_input: Layer, last_output: Layer) -> dict[str, str]:
    """Returns the metadata of an export. A preprocessing that is not known is left out."""
    metadata = {}
    if states_scale(first_input):
        settings = copy.deepcopy(first_input.config.preprocessing)
        settings.ClearField("overridden")
        settings.ClearField("unknown_scale")
        metadata[PREPROCESSING_KEY] = text_format.MessageToString(settings)
    if names := last_output.config.class_name:
        metadata[CLASS_NAMES_KEY] = json.dumps(list(names))
    if is_regression(last_output):
        metadata[LOSS_KEY] = enum_name(last_output.config, "loss_function")
    if last_output.has_masks:
        metadata[ACTIVATION_KEY] = last_output.activation
    if values := last_output.config.mask_value:
        metadata[MASK_VALUES_KEY] = ",".join(values)
    return metadata


def stated_preprocessing(metadata: Mapping[str, str]) -> schema.Preprocessing | None:
    if PREPROCESSING_KEY in metadata:
        try:
            return text_format.Parse(metadata[PREPROCESSING_KEY], schema.Preprocessing())
        except text_format.ParseError as error:
            raise ConvnetError(f"the metadata {PREPROCESSING_KEY} is damaged ({error}); fix or remove it.") from None
    # YOLOv5 writes only these two keys, and its classifiers expect ImageNet's statistics, unlike its detectors.
    is_other = metadata.keys() == {"stride", "names"} or metadata.get("author", "Ultralytics") != "Ultralytics"
    if is_other or not _ultralytics_names(metadata):
        return None
    fit = "CROP" if metadata.get("task", "classify") == "classify" else "LETTERBOX"
    return schema.Preprocessing(fit=fit, mean=[0], std=[1])


def restore_pixel_softmax(metadata: Mapping[str, str], output: schema.Layer, edges: Iterable[schema.Edge]) -> bool:
    """Turns the softmax edge into an exported segmentation's output into its activation. Returns whether it did."""
    edge, *others = (edge for edge in edges if edge.dest == output.name)
    is_over_channels = enum_name(edge.softmax, "axis") == "CHANNELS" and not edge.softmax.log
    if metadata.get(ACTIVATION_KEY) != "PIXEL_SOFTMAX" or others or output.activation or not is_over_channels:
        return False
    set_from(edge, {"softmax": None, "edge_type": "IDENTITY"})
    set_from(output, {"activation": "PIXEL_SOFTMAX"})
    return True


def describe_output(metadata: Mapping[str, str], output: schema.Layer, size: int) -> None:
    """Gives the last output, which has `size` values, the classes and the loss function that the metadata states."""
    if metadata.get(LOSS_KEY) in REGRESSION_LOSSES:
        set_from(output, {"loss_function": metadata[LOSS_KEY]})
    if MASK_VALUES_KEY in metadata and enum_name(output, "activation") == "PIXEL_SOFTMAX":
        if not are_mask_values(values := metadata[MASK_VALUES_KEY].split(","), size):
            raise ConvnetError(f"the metadata {MASK_VALUES_KEY} is no list of {size} values; fix or remove it.")
        output.mask_value.extend(values)
    if CLASS_NAMES_KEY in metadata:
        with contextlib.suppress(ValueError, TypeError, RecursionError):
            names = json.loads(metadata[CLASS_NAMES_KEY])
            output.class_name.extend(names if isinstance(names, list) else [])
        if len(output.class_name) != size:
            raise ConvnetError(f"the metadata {CLASS_NAMES_KEY} is no JSON list of {size} names; fix or remove it.")
    elif len(names := _ultralytics_names(metadata)) == size:  # A detector's output is not a score for each class.
        output.class_name.extend(names)


def _ultralytics_names(metadata: Mapping[str, str]) -> list[str]:
    """Reads `names`, which is the text of a Python dict from each class's index to its name."""
    with contextlib.suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        names = ast.literal_eval(metadata["names"][:MAX_NAMES_LENGTH])
        by_index = {int(index): name for index, name in names.items()} if isinstance(names, dict) else {}
        return [str(by_index[index]).encode(errors="replace").decode() for index in range(len(by_index))]
    return []
