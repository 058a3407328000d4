"""Copies a model's architecture without the settings that it was trained with."""

import itertools

from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import DEFAULT_OF_ROLE
from convnet.formats.pbtxt.freezing import FIXED, is_fixed
from convnet.formats.pbtxt.writer import set_from

INITIALIZATION_FIELDS = ("initialization", "init_wt", "init_bias", "pretrained_model", "pretrained_edge_name")


def without_training_settings(old: schema.Model) -> schema.Model:
    """Returns a model with the same layers and edges, but no initializers or optimizers. Constants stay constant."""
    model = schema.Model(seed=old.seed, layer=old.layer, edge=old.edge)
    for field in ("precision", "engine", "patch_size"):
        if old.HasField(field):
            setattr(model, field, getattr(old, field))
    for edge in model.edge:
        schema.clear(edge, *INITIALIZATION_FIELDS)
    for layer in model.layer:
        if layer.preprocessing.overridden:
            layer.preprocessing.ClearField("overridden")
    for owner, role in itertools.product([*model.layer, *model.edge], DEFAULT_OF_ROLE):
        if (field := f"{role}_optimizer") in owner.DESCRIPTOR.fields_by_name:
            is_constant = is_fixed(getattr(owner, field))
            owner.ClearField(field)
            set_from(owner, {field: FIXED if is_constant else None})
    return model
