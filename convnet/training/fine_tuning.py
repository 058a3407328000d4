"""Prepares a trained network for fine-tuning: gives it a recipe, and freezes layers. See docs/guides/importing.md."""

import numpy as np

from convnet.formats.initialization import starts_untrained
from convnet.formats.pbtxt.freezing import freeze, is_fixed
from convnet.formats.pbtxt.heads import find_head, is_trained
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.stripping import without_training_settings
from convnet.formats.pbtxt.writer import set_from
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError

# Adam's steps do not depend on the gradients' scale, so the learning rate follows the weights' scale, which differs
# tenfold between checkpoints of one network. It is this fraction of their typical size; batch norm allows a larger one.
FRACTION_WITH_BATCH_NORM, FRACTION_WITHOUT = 0.008, 0.004
MAX_OUTPUT_CHANGE = 0.2  # in one step without batch norm, as a fraction of the output
MAX_EDGES_PER_BATCH_NORM = 4  # An export may fold most batch norms away, and leave one in its head.
OPTIMIZER = {"optimizer_type": "ADAMW", "epsilon_decay": "COSINE", "warmup_epochs": 0.5}
RECIPE = {
    "checkpoint_dir": "runs",
    "max_epochs": 10,
    "print_after_epochs": 1,
    "validate_after_epochs": 1,
    "default_weight_optimizer": OPTIMIZER | {"l2_decay": 0.01},
    "default_bias_optimizer": OPTIMIZER,
}
# Small weights keep the head's first gradients from upsetting the trained layers.
HEAD_INITIALIZATION = {"initialization": "DENSE_GAUSSIAN_SQRT_FAN_IN", "init_wt": 0.1}
NEW_HEAD = HEAD_INITIALIZATION | {"weight_optimizer": {"epsilon": 0.01}, "bias_optimizer": {"epsilon": 0.01}}
MAX_BN_F = 0.9  # With this momentum, the running statistics follow the new data within a short run.


def with_recipe(network: Network, weights: Weights, name: str, checkpoint: str) -> Network:
    """Returns a copy that takes all its weights from `checkpoint`, and has the recipe as its only training settings."""
    model = without_training_settings(network.model)
    set_from(model, {"name": name, "pretrained_model": checkpoint} | RECIPE)
    model.default_weight_optimizer.epsilon = model.default_bias_optimizer.epsilon = _learning_rate(network, weights)
    for layer in model.layer:
        if layer.batch_normalize:
            layer.bn_f = min(layer.bn_f, MAX_BN_F)
    return Network(model)


def inherited_weights(network: Network, source: Weights) -> Weights:
    """Returns those of the source's weights that the network starts from."""
    kept = {parameter.name for parameter in network.parameters if not starts_untrained(parameter, network.model)}
    weights = Weights([parameter for parameter in source.parameters if parameter.name in kept])
    weights.update(source)
    return weights


def freeze_up_to(network: Network, last: str) -> Network:
    """Returns the network with the layer `last` and those before it frozen or, if that is empty, all but the head."""
    if last:
        frozen = network.behind([network.layer(last)])
    elif head := find_head(network):
        frozen = [layer for layer in network.layers.values() if layer not in head.layers]
    else:
        raise ConvnetError(
            "the network has no head to leave free; add one with --classes, or name a layer to --freeze."
        )
    freeze(network.model, {layer.name for layer in frozen})
    network = Network(network.model)
    if not count_trainable(network):
        raise ConvnetError(f"--freeze {last} leaves nothing to learn; name an earlier layer.")
    return network


def count_trainable(network: Network) -> int:
    """Returns the number of weights that training would change."""
    return sum(
        parameter.size
        for parameter in network.parameters
        if parameter.learns and not is_fixed(getattr(parameter.owner, f"{parameter.role}_optimizer"))
    )


def _learning_rate(network: Network, weights: Weights) -> float:
    """Returns the learning rate, to two digits.

    A step of Adam moves every weight by about that much, which can change an edge's output by lr * sqrt(fan-in) / its
    weights' root mean square. Without batch norm, as in an export that folded it, the changes of all edges add up.
    """
    filters = [weights[edge.used_parameters[0].name] for edge in network.edges if is_trained(edge)]
    sizes = np.array([np.sqrt(np.square(values, dtype=np.float64).mean()) for values in filters])
    fan_ins, sizes = np.array([values[0].size for values in filters])[sizes > 0], sizes[sizes > 0]
    batch_norms = sum(bool(layer.parameters) for layer in network.layers.values())
    if not sizes.size:
        return FRACTION_WITHOUT
    if len(filters) <= MAX_EDGES_PER_BATCH_NORM * batch_norms:
        lr = FRACTION_WITH_BATCH_NORM * np.median(sizes)
    else:
        lr = min(FRACTION_WITHOUT * np.median(sizes), MAX_OUTPUT_CHANGE / (np.sqrt(fan_ins) / sizes).sum())
    return float(f"{lr:.2g}")
