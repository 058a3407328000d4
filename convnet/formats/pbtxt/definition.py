"""Extracts the part of a model that gives its weights their meaning, and compares it between two models."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf.message import Message

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import ignored_fields
from convnet.formats.pbtxt.schema import edge_kind, edge_name, enum_name, for_axis, op_message

# Editing these changes how a network is trained, shown or run, but not what its weights compute. Any other field
# counts, so a new one is safe by default.
FREE_FIELDS = {
    "Layer": (
        *("size", "is_input", "is_output", "display", "gpu_id", "alias", "tied_data", "image_size_t"),
        *("dropprob", "gaussian_dropout", "max_act_gaussian_dropout"),
        *("loss_function", "performance_metric", "loss_function_weight", "hinge_margin", "label_smoothing", "top_k"),
        *("bn_f", "bn_form", "bn_frozen", "init_gamma", "gamma_optimizer", "beta_optimizer", "class_weight"),
    ),
    "Edge": (
        *("initialization", "init_wt", "init_bias", "pretrained_model", "pretrained_edge_name"),
        *("weight_optimizer", "bias_optimizer", "block_backprop", "scale_gradients", "adaptive_rate"),
        *("first_maximum_only", "stack_dropprob", "partial_sum", "gpu_id", "display", "engine"),
        *("grad_check", "grad_check_num_params", "grad_check_epsilon"),
    ),
}
PER_AXIS = ("kernel_size", "stride", "padding", "dilation")
# A model may leave these to its run or its edges.
INHERITED = ("class_name", "mask_value", "preprocessing", "num_channels")


def definition_of(model: schema.Model) -> schema.Model:
    """Returns the model's layers and edges, with their classes and preprocessing, and without any training settings."""
    definition, hidden = schema.Model(layer=model.layer, edge=model.edge), {edge.dest for edge in model.edge}
    for part in (*definition.layer, *definition.edge):
        schema.clear(part, *FREE_FIELDS[part.DESCRIPTOR.name])
    for layer in definition.layer:
        for field in ("image_size_y", "image_size_x"):
            if layer.name in hidden:
                layer.ClearField(field)
            elif getattr(layer, field) <= 0:
                setattr(layer, field, model.patch_size)
    for message, field, _ in list(ignored_fields(definition)):
        if not field.endswith("_t"):  # These only seem ignored, because image_size_t has been cleared.
            message.ClearField(field)
    return definition


def first_difference(model: schema.Model, trained: schema.Model) -> str | None:
    """Describes a way in which the model would compute something other than the definition that was `trained`.

    Layers that were added or removed at the end change none of the others, so they are no difference.
    """
    return next(_differences(definition_of(model), trained), None)


def unshared_layer(model: schema.Model, trained: schema.Model) -> str | None:
    """Describes a layer that only one of the two has."""
    current, previous = ({layer.name for layer in own.layer} for own in (model, trained))
    return next(
        (f"layer '{name}' was {'added' if name in current else 'removed'}" for name in sorted(current ^ previous)), None
    )


def inherit(model: schema.Model, trained: schema.Model) -> None:
    """Gives the model the class names, the mask values and the preprocessing that it was `trained` with."""
    by_name = {layer.name: layer for layer in trained.layer}
    for layer, old in ((layer, by_name[layer.name]) for layer in model.layer if layer.name in by_name):
        if old.class_name and not layer.class_name:
            layer.class_name.extend(old.class_name)
            if _holds_characters(old):
                layer.num_channels = old.num_channels
        if not layer.mask_value:
            layer.mask_value.extend(old.mask_value)
        if old.HasField("preprocessing"):
            scale = _added_normalization(layer, old)
            take_preprocessing(layer, old.preprocessing)
            layer.preprocessing.MergeFrom(schema.Preprocessing(**scale))


def take_preprocessing(layer: schema.Layer, trained: schema.Preprocessing) -> None:
    """Replaces the layer's preprocessing. It keeps its bit depth if the run had none."""
    bit_depth = trained.bit_depth or layer.preprocessing.bit_depth
    layer.preprocessing.SetInParent()
    layer.preprocessing.CopyFrom(trained)
    if bit_depth:
        layer.preprocessing.bit_depth = bit_depth


def _added_normalization(layer: schema.Layer, old: schema.Layer) -> dict[str, Any]:
    """Returns the layer's mean and std, if they were added because its run could not determine them."""
    scale = {name: list(getattr(layer.preprocessing, name)) for name in ("mean", "std")}
    previous = old.preprocessing
    was_unknown = previous.unknown_scale and not (
        previous.mean or previous.std or scale.keys() & set(previous.overridden)
    )
    return scale if was_unknown and all(scale.values()) else {}


def _differences(current: schema.Model, previous: schema.Model) -> Iterator[str]:
    old_layers = {layer.name: layer for layer in previous.layer}
    shared = {layer.name: layer for layer in current.layer if layer.name in old_layers}
    if not shared:
        yield "none of its layers has the name of a trained one"
    for name, layer in shared.items():
        yield from (f"layer '{name}': {change}" for change in _layer_changes(layer, old_layers[name]))
    edges, old_edges = (_by_name(edge for edge in model.edge if edge.dest in shared) for model in (current, previous))
    for name in edges | old_edges:
        if len(edges[name]) != len(old_edges[name]):
            yield f"edge '{name}' was {'added' if len(edges[name]) > len(old_edges[name]) else 'removed'}"
        for edge, old in zip(edges[name], old_edges[name], strict=False):
            yield from (f"edge '{name}': {change}" for change in _changes(_settings(edge), _settings(old)))
    operands, old_operands = _operands_by_layer(current), _operands_by_layer(previous)
    yield from (
        f"layer '{name}': its operands were reordered" for name in shared if operands[name] != old_operands[name]
    )


def _layer_changes(layer: schema.Layer, old: schema.Layer) -> Iterator[str]:
    yield from _changes(_settings(layer), _settings(old))
    is_sized = layer.num_channels > 0 and old.num_channels > 0 and not (old.class_name and _holds_characters(old))
    if is_sized and layer.num_channels != old.num_channels:
        yield f"num_channels is {layer.num_channels}, but was {old.num_channels}"
    for index, (name, old_name) in enumerate(zip(layer.class_name, old.class_name, strict=False)):
        if name != old_name:
            yield f"class_name {index} (from 0) is '{name}', but was '{old_name}'"
    if layer.class_name and old.class_name and len(layer.class_name) != len(old.class_name):
        yield f"it names {len(layer.class_name)} classes, but named {len(old.class_name)}"
    if layer.mask_value and old.mask_value and layer.mask_value != old.mask_value:
        yield f"mask_value is {list(layer.mask_value)}, but was {list(old.mask_value)}"
    if old.HasField("preprocessing"):
        names = {field.name for field, _ in layer.preprocessing.ListFields()}
        names -= {"overridden", *old.preprocessing.overridden, *["bit_depth"] * (not old.preprocessing.bit_depth)}
        names -= _added_normalization(layer, old).keys()
        stated = {name: _format_field(layer.preprocessing, name) for name in sorted(names)}
        used = {name: _format_field(old.preprocessing, name) for name in stated}
        yield from (f"preprocessing: {change}" for change in _changes(stated, used))


def _changes(current: dict[str, str], previous: dict[str, str]) -> Iterator[str]:
    """Describes each setting that both have, with different values."""
    for field, value in current.items():
        if value != previous.get(field, value):
            yield f"{field} is {value}, but was {previous[field]}"


def _settings(part: Message) -> dict[str, str]:
    """Returns the value of each field of a layer or an edge, so that all spellings of one setting are equal."""
    skipped = {*FREE_FIELDS[part.DESCRIPTOR.name], *INHERITED, *(f"{f}_{axis}" for f in PER_AXIS for axis in "yx")}
    fields = (field.name for field in part.DESCRIPTOR.fields if not field.containing_oneof)
    settings = {name: _format_field(part, name) for name in fields if name not in skipped}
    if isinstance(part, schema.Edge) and (op := op_message(part)) is not None:
        settings["edge_type"] = kind = edge_kind(part)
        settings |= {f"{kind.lower()}: {name}": _format_value(op, name) for name in op.DESCRIPTOR.fields_by_name}
    return settings


def _format_field(message: Message, name: str) -> str:
    """Formats a field of a layer, an edge or a preprocessing, with any fields that override it applied."""
    value = getattr(message, name)
    if name in PER_AXIS:
        return " by ".join(dict.fromkeys(str(for_axis(message, name, axis)) for axis in "yx"))
    if name in ("padding_bottom", "padding_right") and not message.HasField(name):
        return str(for_axis(message, "padding", "y" if name == "padding_bottom" else "x"))
    if name == "layer_slice":
        return ", ".join(sorted(f"'{part.name}' of {part.num_channels}" for part in value)) or "unset"
    if name in ("mean", "std"):
        numbers = [f"{number:g}" for number in value] or ["0" if name == "mean" else "1"]
        return ",".join(numbers if len(set(numbers)) > 1 else numbers[:1])
    if name in ("mean_image", "std_image"):
        return f"an image with the checksum {zlib.crc32(''.join(value).encode()):08x}"
    return _format_value(message, name)


def _format_value(message: Message, name: str) -> str:
    value = getattr(message, name)
    if message.DESCRIPTOR.fields_by_name[name].enum_type:
        return enum_name(message, name)
    if isinstance(value, str):
        return f"'{value}'"
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _by_name(edges: Iterable[schema.Edge]) -> dict[str, list[schema.Edge]]:
    """Groups edges by name. A residual block's edges may share a name."""
    groups = defaultdict(list)
    for edge in sorted(edges, key=lambda edge: (edge.edge_type, edge_kind(edge))):
        groups[edge_name(edge)].append(edge)
    return groups


def _operands_by_layer(model: schema.Model) -> dict[str, list[str]]:
    operands = defaultdict(list)
    for edge in (edge for edge in model.edge if edge_kind(edge) == "OPERAND"):
        operands[edge.dest].append(edge_name(edge))
    return operands


def _holds_characters(layer: schema.Layer) -> bool:
    return layer.one_hot or enum_name(layer, "activation") == "FRAME_SOFTMAX"
