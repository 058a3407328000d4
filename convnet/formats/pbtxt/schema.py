"""Exposes the schema's messages, and helpers that read their fields."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from convnet.formats.pbtxt.messages import *  # noqa: F403
from convnet.formats.pbtxt.messages import Edge
from convnet.ir.op import Op, op_class

RECURRENT_TYPES = ("RNN_RELU", "RNN_TANH", "GRU", "LSTM")
OUTPUT = "output"  # the alias of the layer that is predicted
TYPES_WITH_WEIGHTS = ("FC", "CONVOLUTIONAL", "LOCAL", "CONV_ONETOONE", "ADDER", *RECURRENT_TYPES)
INITIAL_STATE_TYPES, FINAL_STATE_TYPES = ("INITIAL_STATE", "INITIAL_CELL"), ("FINAL_STATE", "FINAL_CELL")
RECURRENT_INPUT_TYPES = (*INITIAL_STATE_TYPES, "LENGTHS")
UNSUMMED_TYPES = (*RECURRENT_INPUT_TYPES, "OPERAND")  # These edges give another edge's op its further inputs.
# Only training applies these fields, of a stream and of a dataset.
SAMPLE_AUGMENTATION = ("trivial_augment", "color_jitter", "random_erasing")
MIXING_FIELDS = ("mixup", "cutmix", "mix_probability")
OP_FIELDS = tuple(field.name for field in Edge.DESCRIPTOR.oneofs_by_name["op"].fields)  # one for each typed op


def enum_name(message: Message, field: str) -> str:
    """Returns the name of an enum field's value."""
    enum = message.DESCRIPTOR.fields_by_name[field].enum_type
    assert enum, f"{field} is not an enum"
    return enum.values_by_number[getattr(message, field)].name


def for_axis(message: Message, field: str, axis: str) -> int:
    """Returns a per-axis field such as `stride_y` if it is set, and otherwise the shared field, such as `stride`."""
    return getattr(message, f"{field}_{axis}" if message.HasField(f"{field}_{axis}") else field)


def clear(message: Message, *fields: str) -> None:
    for field in fields:
        message.ClearField(field)


def edge_name(edge: Edge) -> str:
    ends = (edge.source, edge.source_slice), (edge.dest, edge.dest_slice)
    return ":".join("_".join(filter(None, end)) for end in ends)


def edge_kind(edge: Edge) -> str:
    """Returns the name of an edge's typed op in upper case, such as "CLIP", or else of its edge_type."""
    return (edge.WhichOneof("op") or enum_name(edge, "edge_type")).upper()


def op_message(edge: Edge) -> Message | None:
    """Returns the attributes of an edge's typed op, or None if the edge has an edge_type instead."""
    return getattr(edge, field) if (field := edge.WhichOneof("op")) else None


def typed_op(edge: Edge) -> Op:
    """Returns a new op for an edge's typed message. An enum gives its value's name, and a repeated field a tuple."""
    message = getattr(edge, name := edge_kind(edge).lower())
    values = {
        field.name: enum_name(message, field.name) if field.enum_type else getattr(message, field.name)
        for field in message.DESCRIPTOR.fields
    }
    attributes: dict[str, Any] = {k: v if isinstance(v, int | float | str) else tuple(v) for k, v in values.items()}
    return op_class(name)(**attributes)


def has_weights(edge: Edge) -> bool:
    """Returns whether the edge's op has parameters, of its own or tied."""
    return typed_op(edge).has_parameters if edge.WhichOneof("op") else edge_kind(edge) in TYPES_WITH_WEIGHTS


def has_trainable_weights(edge: Edge) -> bool:
    """Returns whether the edge's op has any parameter that is not a constant, whether or not the edge is frozen."""
    return typed_op(edge).is_trainable if edge.WhichOneof("op") else has_weights(edge)


def owns_weights(edge: Edge) -> bool:
    return has_weights(edge) and not edge.tied_to


def saved_names(edges: Iterable[Edge]) -> Callable[[Edge], str]:
    """Returns a function that gives an edge's name in checkpoints.

    That name omits the slices, unless two of `edges` would then share it.
    """
    between = Counter((edge.source, edge.dest) for edge in edges if owns_weights(edge))
    return lambda edge: edge_name(edge) if between[edge.source, edge.dest] > 1 else f"{edge.source}:{edge.dest}"


def set_fields(message: Message, place: str = "") -> Iterator[tuple[str, Any, FieldDescriptor, Any]]:
    """Yields every set field at any depth, as its location for messages, its message, its descriptor and its value.

    A message's own fields come right after the field that holds the message.
    """
    for field, value in message.ListFields():
        yield place, message, field, value
        if field.message_type:
            for child in [value] if isinstance(value, Message) else value:
                yield from set_fields(child, f"{place}{field.name}{_quoted_name(child)}: ")


def _quoted_name(message: Message) -> str:
    if isinstance(message, Edge):
        return f" '{edge_name(message)}'"
    keys = (key for key in ("name", "layer_name", "layer") if key in message.DESCRIPTOR.fields_by_name)
    return next((f" '{getattr(message, key)}'" for key in keys), "")
