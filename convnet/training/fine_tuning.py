"""Prepares a trained network for more training: a recipe, a new head, and frozen layers. See docs/importing.md."""

import copy
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import DEFAULT_OF_ROLE
from convnet.formats.pbtxt.freezing import FIXED, is_fixed
from convnet.formats.pbtxt.heads import find_head, has_softmax, is_trained
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import OUTPUT, Config, edge_name, enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError

# Adam's steps do not depend on the gradients' scale, so the learning rate follows the weights', which differs tenfold
# between checkpoints of one network. It is this fraction of their typical size; batch norm makes a larger one safe.
FRACTION_WITH_BATCH_NORM, FRACTION_WITHOUT = 0.008, 0.004
MAX_OUTPUT_CHANGE = 0.2  # in one step without batch norm, as a fraction of the output
MAX_EDGES_PER_BATCH_NORM = 4  # an export may fold most of them away, and leave one in its head
OPTIMIZER = {"optimizer_type": "ADAMW", "epsilon_decay": "COSINE", "warmup_epochs": 0.5}
RECIPE = {
    "checkpoint_dir": "runs",
    "max_epochs": 10,
    "print_after_epochs": 1,
    "validate_after_epochs": 1,
    "default_weight_optimizer": OPTIMIZER | {"l2_decay": 0.01},
    "default_bias_optimizer": OPTIMIZER,
}
FRESH = {
    "initialization": "DENSE_GAUSSIAN_SQRT_FAN_IN",
    "init_wt": 0.1,  # so that its first errors do not upset the trained layers
    "weight_optimizer": {"epsilon": 0.01},
    "bias_optimizer": {"epsilon": 0.01},
}
MAX_BN_F = 0.9  # so that the running statistics follow the new data within a short run
OF_A_HEAD = ("source", "source_slice", "kernel_size", "stride", "padding", "dilation", "edge_type")  # fields start so
OF_EARLIER_TRAINING = ("initialization", "init_wt", "init_bias", "pretrained_model", "pretrained_edge_name")


def with_recipe(network: Network, weights: Weights, name: str, checkpoint: str) -> Network:
    """Its layers and edges, with all their weights from `checkpoint`, and without any earlier settings of training."""
    old, model = network.model, schema.Model()
    set_from(model, {"name": name, "seed": old.seed, "pretrained_model": checkpoint} | RECIPE)
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = _rate_for(network, weights)
    for field in ("precision", "engine", "patch_size"):
        if old.HasField(field):
            setattr(model, field, getattr(old, field))
    model.layer.extend(old.layer)
    model.edge.extend(old.edge)
    for edge in model.edge:
        set_from(edge, dict.fromkeys(OF_EARLIER_TRAINING))
    for layer in model.layer:
        if layer.preprocessing.overridden:
            layer.preprocessing.ClearField("overridden")
        if layer.batch_normalize:
            layer.bn_f = min(layer.bn_f, MAX_BN_F)
    for owner, role in itertools.product([*model.layer, *model.edge], DEFAULT_OF_ROLE):
        if (field := f"{role}_optimizer") in owner.DESCRIPTOR.fields_by_name:
            is_constant = is_fixed(getattr(owner, field))
            owner.ClearField(field)
            set_from(owner, {field: FIXED if is_constant else None})
    return Network(model)


def with_new_head(network: Network, count: int, names: Sequence[str]) -> Network:
    """In place of the old head or, if there is none, after the output. What does not lead to it is left out."""
    head, old, model = find_head(network), network.last_output, copy.deepcopy(network.model)
    kept = network.behind([network.layers[edge.config.source] for edge in head.edges] if head else [old])
    if not head and has_softmax([old]):
        raise ConvnetError(f"no single layer's weights lead to the softmax in {old.label}; edit the head by hand.")
    _keep_only(model, {layer.name for layer in kept})
    output = _free_name(model, old.name if head else "classifier")
    if head:
        edges, is_map = [_geometry_of(edge.config) for edge in head.edges], head.edges[0].shape[:2] != (1, 1)
    else:
        edges, is_map = [{"source": old.name, "edge_type": "CONV_ONETOONE"}], old.shape[:2] != (1, 1)
    scores = _free_name(model, f"{output}_map") if is_map else output
    for fields in edges:
        is_conv = fields.get("edge_type") == "CONVOLUTIONAL"
        set_from(model.edge.add(), fields | {"dest": scores, "shared_bias": is_conv or None} | FRESH)
    model.layer.add(name=scores, num_channels=count)
    if is_map:
        model.layer.add(name=output)
        model.edge.add(source=scores, dest=output, edge_type="AVERAGE_POOL")
    alias = [OUTPUT] if output != OUTPUT and _free_name(model, OUTPUT) == OUTPUT else []
    activation = "FRAME_SOFTMAX" if old.activation == "FRAME_SOFTMAX" else "SOFTMAX"
    set_from(model.layer[-1], {"activation": activation, "alias": alias, "class_name": names})
    return Network(model)


def frozen_layers(network: Network, last: str) -> list[Layer]:
    """The layer `last` and those before it or, if that is empty, all but the head."""
    if last:
        return network.behind([network.layer(last)])
    if not (head := find_head(network)):
        raise ConvnetError(
            "the network has no head to leave free; add one with --classes, or name a layer to --freeze."
        )
    return [layer for layer in network.layers.values() if layer not in head.layers]


def learning_weights(network: Network) -> int:
    return sum(
        parameter.size
        for parameter in network.parameters
        if parameter.learns and not is_fixed(getattr(parameter.owner, f"{parameter.role}_optimizer"))
    )


def _rate_for(network: Network, weights: Weights) -> float:
    """Returns the learning rate, to two digits.

    A step of Adam moves every weight by about that much, which can change an edge's output by rate * sqrt(fan-in) / its
    weights' root mean square. Without batch norm, as in an export that folded it, the changes of all edges add up.
    """
    filters = [weights[edge.used_parameters[0].name] for edge in network.edges if is_trained(edge)]
    sizes = np.array([np.sqrt(np.square(values, dtype=np.float64).mean()) for values in filters])
    fan_ins, sizes = np.array([values[0].size for values in filters])[sizes > 0], sizes[sizes > 0]
    batch_norms = sum(bool(layer.parameters) for layer in network.layers.values())
    if not sizes.size:
        return FRACTION_WITHOUT
    if len(filters) <= MAX_EDGES_PER_BATCH_NORM * batch_norms:
        rate = FRACTION_WITH_BATCH_NORM * np.median(sizes)
    else:
        rate = min(FRACTION_WITHOUT * np.median(sizes), MAX_OUTPUT_CHANGE / (np.sqrt(fan_ins) / sizes).sum())
    return float(f"{rate:.2g}")


def _geometry_of(edge: Config) -> dict[str, object]:
    fields = {field.name: value for field, value in edge.ListFields() if field.name.startswith(OF_A_HEAD)}
    return fields | {"edge_type": enum_name(edge, "edge_type")}


def _keep_only(model: Config, names: Collection[str]) -> None:
    """None of them is the output any longer."""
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
            layer.ClearField("class_name")


def _free_name(model: Config, name: str) -> str:
    taken = {word for layer in model.layer for word in (layer.name, *layer.alias)}
    while name in taken:
        name += "_new"
    return name
