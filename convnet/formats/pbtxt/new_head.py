"""Edits a model's layers and edges to give it a new head."""

import copy
from collections.abc import Collection, Mapping, Sequence

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.heads import find_head, has_softmax
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import OUTPUT, edge_name, enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError
from convnet.support.tasks import CLASSIFICATION, MULTILABEL, REGRESSION, SEGMENTATION

# A new head copies the old head's fields whose names start with one of these.
GEOMETRY_PREFIXES = ("source", "kernel_size", "stride", "padding", "dilation", "edge_type")
OUTPUT_FIELDS: dict[str, dict[str, object]] = {  # by task
    CLASSIFICATION: {"activation": "SOFTMAX"},
    MULTILABEL: {"activation": "LOGISTIC", "loss_function": "CROSS_ENTROPY_BINARY"},
    REGRESSION: {"activation": None, "loss_function": "SQUARED_ERROR"},
    SEGMENTATION: {"activation": "PIXEL_SOFTMAX", "performance_metric": "MEAN_IOU"},
}


def with_new_head(
    network: Network, count: int, names: Sequence[str], edge_fields: Mapping[str, object], task: str = CLASSIFICATION
) -> Network:
    """Returns a copy with a head of `count` units for the task, in place of the old head or else after the output.

    The new edges get `edge_fields`. Layers that do not lead to the head are left out.
    """
    head, old, model = find_head(network), network.last_output, copy.deepcopy(network.model)
    kept = network.behind([network.layers[edge.config.source] for edge in head.edges] if head else [old])
    if not head and has_softmax([old]):
        raise ConvnetError(f"no single layer's weights lead to the softmax in {old.label}; edit the head by hand.")
    keep_only(model, {layer.name for layer in kept})
    output = unused_name(model, old.name if head else "classifier")
    if head:
        edges, is_map = [_geometry_of(edge.config) for edge in head.edges], head.edges[0].shape[:2] != (1, 1)
    else:
        edges, is_map = [{"source": old.name, "edge_type": "CONV_ONETOONE"}], old.shape[:2] != (1, 1)
    if is_map and task == REGRESSION:  # Its weights must enter the output, which alone stays float32.
        for fields in edges:
            model.layer.add(name=(pooled := unused_name(model, f"{output}_pool")))
            model.edge.add(source=str(fields["source"]), dest=pooled, edge_type="AVERAGE_POOL")
        edges, is_map = [{"source": layer.name, "edge_type": "FC"} for layer in model.layer[-len(edges) :]], False
    scores = unused_name(model, f"{output}_map") if is_map else output
    for fields in edges:
        is_conv = fields.get("edge_type") == "CONVOLUTIONAL"
        set_from(model.edge.add(), {**fields, "dest": scores, "shared_bias": is_conv or None, **edge_fields})
    model.layer.add(name=scores, num_channels=count)
    if is_map:
        model.layer.add(name=output)
        model.edge.add(source=scores, dest=output, edge_type="AVERAGE_POOL")
    alias = [OUTPUT] if output != OUTPUT and unused_name(model, OUTPUT) == OUTPUT else []
    activation = {"activation": "FRAME_SOFTMAX"} if old.activation == "FRAME_SOFTMAX" else OUTPUT_FIELDS[task]
    set_from(model.layer[-1], {**activation, "alias": alias, "class_name": names})
    return Network(model)


def _geometry_of(edge: schema.Edge) -> dict[str, object]:
    return {"edge_type": "FC"} | {
        field.name: enum_name(edge, field.name) if field.enum_type else value
        for field, value in edge.ListFields()
        if field.name.startswith(GEOMETRY_PREFIXES)
    }


def keep_only(model: schema.Model, names: Collection[str]) -> None:
    """Removes all other layers, and whatever marks one of the kept layers as the output."""
    layers, edges = [layer for layer in model.layer if layer.name in names], [e for e in model.edge if e.dest in names]
    kept = {"", *map(edge_name, edges)}
    if tied := [edge for edge in edges if edge.tied_to not in kept]:
        raise ConvnetError(
            f"edge '{edge_name(tied[0])}' takes its weights from '{tied[0].tied_to}', which a new head leaves out; "
            "import it without --classes, and edit the head by hand."
        )
    del model.layer[:], model.edge[:]
    model.layer.extend(layers)
    model.edge.extend(edges)
    for layer in model.layer:
        set_from(layer, {"alias": [alias for alias in layer.alias if alias != OUTPUT]})
        if not layer.one_hot:
            schema.clear(layer, "class_name", "mask_value")


def unused_name(model: schema.Model, name: str) -> str:
    taken = {word for layer in model.layer for word in (layer.name, *layer.alias)}
    while name in taken:
        name += "_new"
    return name
