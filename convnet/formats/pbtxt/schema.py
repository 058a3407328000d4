"""Offers the schema's messages, and the helpers that read their fields."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from google.protobuf.message import Message

from convnet.formats.pbtxt.messages import *  # noqa: F403
from convnet.ir.op import Op, op_class

Config: TypeAlias = Any  # any of the messages; their fields exist only at run time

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


def edge_kind(edge: Config) -> str:
    """Returns the name of an edge's typed op in upper case, such as "CLIP", or else of its edge_type."""
    return (edge.WhichOneof("op") or enum_name(edge, "edge_type")).upper()


def has_weights(edge: Config) -> bool:
    """Returns whether the edge's op has parameters, of its own or tied."""
    if field := edge.WhichOneof("op"):
        return op_class(field).declare_parameters is not Op.declare_parameters
    return edge_kind(edge) in TYPES_WITH_WEIGHTS


def owns_weights(edge: Config) -> bool:
    return has_weights(edge) and not edge.tied_to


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
