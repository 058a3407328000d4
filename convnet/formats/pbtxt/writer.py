"""Sets messages' fields from Python values, and writes models as text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from convnet.formats.pbtxt import schema
from convnet.support.errors import ConvnetError, suggestion

_SYNONYMS = {"RELU": "RECTIFIED_LINEAR"}


def set_from(message: Message, fields: Mapping[str, Any]) -> None:
    """Sets fields by name. A dict is merged into its message, a list replaces its field, and None clears a field."""
    known = message.DESCRIPTOR.fields_by_name
    for name, value in fields.items():
        if name not in known:
            raise ConvnetError(f"{message.DESCRIPTOR.name} has no field '{name}'. {suggestion(name, known)}")
        field, current = known[name], getattr(message, name)
        try:
            if value is None:
                message.ClearField(name)
            elif isinstance(current, Message):
                current.SetInParent()
                set_from(current, dict(value))
            elif hasattr(current, "extend"):
                if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
                    raise TypeError("it takes a list")
                message.ClearField(name)
                for item in value:
                    items = getattr(message, name)
                    set_from(items.add(), dict(item)) if field.message_type else items.append(item)
            elif field.enum_type:
                choices, value_name = field.enum_type.values_by_name, str(value).upper()
                if (value_name := _SYNONYMS.get(value_name, value_name)) not in choices:
                    raise ValueError(f"the choices are {', '.join(choices)}")
                setattr(message, name, choices[value_name].number)
            else:
                setattr(message, name, value)
        except (TypeError, ValueError) as error:
            raise ConvnetError(f"{name} cannot be {value!r}: {error}.") from None


def model_text(model: schema.Model, comment: str = "") -> str:
    """Returns a model as text, with a line for each layer and, below it, a line for each incoming edge."""
    lines = [f"# {line}".rstrip() for line in comment.splitlines()]
    for field, value in sorted(model.ListFields(), key=lambda pair: pair[0].message_type is not None):
        if field.name.endswith("_dataset"):
            lines += [f"{field.name} {{", *(f"  {line}" for line in _field_lines(value)), "}"]
        elif field.name not in ("layer", "edge"):
            lines += _field_lines(schema.Model(**{field.name: value}))
    lines.append("")
    incoming = defaultdict(list)
    for edge in model.edge:
        incoming[edge.dest].append(f"edge {{ {_one_line(edge)} }}")
    for layer in model.layer:
        lines += [f"layer {{ {_one_line(layer)} }}", *(f"  {edge}" for edge in incoming.pop(layer.name, []))]
    lines += [edge for edges in incoming.values() for edge in edges]
    return "\n".join(lines) + "\n"


def message_text(message: Message, **layout: Any) -> str:
    """Returns a message as text.

    Unprintable characters are escaped, and so is U+FFFD, which the reader would take for a wrong encoding.
    """

    def escaped(match: re.Match[str]) -> str:
        is_plain = match[0].isprintable() and match[0] != "\ufffd"
        return match[0] if is_plain else "".join(f"\\{byte:03o}" for byte in match[0].encode())

    return re.sub(r"[^\n -~]", escaped, text_format.MessageToString(message, as_utf8=True, **layout))


def _one_line(message: Message) -> str:
    return message_text(message, as_one_line=True, use_short_repeated_primitives=True)


def _field_lines(message: Message) -> list[str]:
    """Returns a line for each field, and for each message of a repeated field."""
    lines = []
    for field, value in message.ListFields():
        if field.message_type:
            lines += [f"{field.name} {{ {_one_line(m)} }}" for m in ([value] if isinstance(value, Message) else value)]
        else:
            lines.append(_one_line(type(message)(**{field.name: value})))
    return lines
