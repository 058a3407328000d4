"""How the optimizers of edges and layers take after the model's two defaults."""

from convnet.config import schema
from convnet.config.schema import Config

DEFAULT_OF_ROLE = {
    "weight": "default_weight_optimizer",
    "gamma": "default_weight_optimizer",
    "bias": "default_bias_optimizer",
    "beta": "default_bias_optimizer",
}


def merged_optimizer(model: Config, owner: Config, role: str) -> Config:
    """`owner` is an edge or a layer."""
    merged, own = schema.Optimizer(), getattr(owner, f"{role}_optimizer")
    merged.MergeFrom(getattr(model, DEFAULT_OF_ROLE[role]))
    if own.milestones or own.milestone_epochs:  # merging would join the lists
        del merged.milestones[:], merged.milestone_epochs[:]
    merged.MergeFrom(own)
    return merged
