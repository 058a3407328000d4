"""Merges each parameter's optimizer from the model's defaults and the fields of its edge or layer."""

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.schema import owns_weights

DEFAULT_OF_ROLE = {
    "weight": "default_weight_optimizer",
    "gamma": "default_weight_optimizer",
    "bias": "default_bias_optimizer",
    "beta": "default_bias_optimizer",
}
# These describe a unit's incoming weights, and would distort a bias or a scale.
WEIGHT_ONLY_FIELDS = (
    *("weight_norm_limit", "weight_norm_constraint"),
    *("shared_prior", "shared_prior_cost", "shared_prior_file"),
)


def merged_optimizer(model: schema.Model, owner: schema.Edge | schema.Layer, role: str) -> schema.Optimizer:
    """Returns the optimizer of one parameter of `owner`, which is an edge or a layer.

    A bias or a batch norm that is given no learning rate follows its weights' optimizer, with its own fields on top.
    """
    own = _merge(getattr(model, DEFAULT_OF_ROLE[role]), getattr(owner, f"{role}_optimizer"))
    if own.HasField("epsilon") or (followed := _followed_optimizer(model, owner, role)) is None:
        return own
    schema.clear(followed, *WEIGHT_ONLY_FIELDS)
    return _merge(followed, own)


def _followed_optimizer(model: schema.Model, owner: schema.Edge | schema.Layer, role: str) -> schema.Optimizer | None:
    """Returns the optimizer that a parameter without a learning rate follows. A gamma follows the nearest edge."""
    if role in ("bias", "beta"):
        return merged_optimizer(model, owner, "weight" if role == "bias" else "gamma")
    if isinstance(owner, schema.Edge):
        return None
    edges = [edge for edge in model.edge if owns_weights(edge)]
    nearest_first = sorted(edges, key=lambda edge: (edge.dest != owner.name, edge.source != owner.name))
    optimizers = (merged_optimizer(model, edge, "weight") for edge in nearest_first)
    return next((optimizer for optimizer in optimizers if optimizer.HasField("epsilon")), None)


def _merge(base: schema.Optimizer, own: schema.Optimizer) -> schema.Optimizer:
    merged = schema.Optimizer()
    merged.MergeFrom(base)
    if own.milestones or own.milestone_epochs:  # MergeFrom would concatenate the lists.
        del merged.milestones[:], merged.milestone_epochs[:]
    merged.MergeFrom(own)
    return merged
