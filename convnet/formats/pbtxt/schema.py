"""The messages of proto/convnet_config.proto.

They are built from its compiled descriptor, which any version of protobuf reads, and live in a pool of their own, so
that a program may load the original's schema too.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

Config: TypeAlias = Any  # any of the messages; their fields exist only at run time

POOL = descriptor_pool.DescriptorPool()
POOL.Add(descriptor_pb2.FileDescriptorSet.FromString(Path(__file__).with_name("schema.desc").read_bytes()).file[0])
FILE: Any = POOL.FindFileByName("convnet_config.proto")


def _message_class(name: str) -> Any:
    return message_factory.GetMessageClass(FILE.message_types_by_name[name])


Model = _message_class("Model")
Layer = _message_class("Layer")
LayerSlice = _message_class("LayerSlice")
Edge = _message_class("Edge")
Optimizer = _message_class("Optimizer")
Preprocessing = _message_class("Preprocessing")
Subnet = _message_class("Subnet")
DatasetConfig = _message_class("DatasetConfig")
DataStreamConfig = _message_class("DataStreamConfig")
FeatureStreamConfig = _message_class("FeatureStreamConfig")
FeatureExtractorConfig = _message_class("FeatureExtractorConfig")

RECURRENT_TYPES = ("RNN_RELU", "RNN_TANH", "GRU", "LSTM")
OUTPUT = "output"  # the alias of the layer that is predicted
TYPES_WITH_WEIGHTS = ("FC", "CONVOLUTIONAL", "LOCAL", "CONV_ONETOONE", "ADDER", *RECURRENT_TYPES)
INITIALS, FINALS = ("INITIAL_STATE", "INITIAL_CELL"), ("FINAL_STATE", "FINAL_CELL")
PRESET_TYPES = (*INITIALS, "LENGTHS")


def enum_name(message: Config, field: str) -> str:
    return message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name


def for_axis(message: Config, field: str, axis: str) -> int:
    """A field such as `stride_y` if it is set, and else `stride`."""
    return getattr(message, f"{field}_{axis}" if message.HasField(f"{field}_{axis}") else field)


def edge_name(edge: Config) -> str:
    ends = (edge.source, edge.source_slice), (edge.dest, edge.dest_slice)
    return ":".join("_".join(filter(None, end)) for end in ends)


def owns_weights(edge: Config) -> bool:
    return enum_name(edge, "edge_type") in TYPES_WITH_WEIGHTS and not edge.tied_to


def saved_names(edges: Iterable[Config]) -> Callable[[Config], str]:
    """What a checkpoint calls an edge among these: it leaves out the slices, unless two would share a name."""
    between = Counter((edge.source, edge.dest) for edge in edges if owns_weights(edge))
    return lambda edge: edge_name(edge) if between[edge.source, edge.dest] > 1 else f"{edge.source}:{edge.dest}"


def set_fields(message: Config, place: str = "") -> Iterator[tuple[str, Config, Any, Any]]:
    """Every field that is set, at any depth: where it is in words, its message, its descriptor, and its value."""
    for field, value in message.ListFields():
        yield place, message, field, value
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from set_fields(child, f"{place}{field.name}{_identity(child)}: ")


def _identity(message: Config) -> str:
    if message.DESCRIPTOR.name == "Edge":
        return f" '{edge_name(message)}'"
    keys = (key for key in ("name", "layer_name", "layer") if key in message.DESCRIPTOR.fields_by_name)
    return next((f" '{getattr(message, key)}'" for key in keys), "")
