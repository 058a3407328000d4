"""Decides which preprocessing an opened model applies: its own, its run's, or the one that the user asks for."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from convnet.config.schema import Config
from convnet.config.writer import set_from
from convnet.errors import concerning
from convnet.importers.draft import Imported
from convnet.notices import warn
from convnet.photos.preprocessing import describe


def with_overrides(opened: Imported, preprocessing: Mapping[str, Any] | None) -> Imported:
    """Replaces fields of each input's preprocessing by those given."""
    if not preprocessing:
        return opened
    with concerning("preprocessing"):
        for layer in opened.network.inputs:
            _override(layer.config.preprocessing, preprocessing)
    is_told = "mean" in preprocessing and "std" in preprocessing
    return opened._replace(guesses_preprocessing=opened.guesses_preprocessing and not is_told)


def inherit_from_run(model: Config, trained: Config, predates_records: bool) -> None:
    """Gives the model's inputs the preprocessing with which its weights were `trained`."""
    used = {layer.name: layer.preprocessing for layer in trained.layer if layer.HasField("preprocessing")}
    for layer in model.layer:
        if layer.name in used and not layer.HasField("preprocessing"):
            layer.preprocessing.CopyFrom(used[layer.name])
            layer.preprocessing.SetInParent()


def warn_of_guesses(opened: Imported) -> None:
    """For when photos are to be read."""
    if opened.guesses_preprocessing and (layer := opened.network.inputs[0]).shape.channels in (1, 3):
        warn(
            f"the model does not say how to prepare photos. {describe(layer, layer.config.preprocessing)} "
            "If it was trained otherwise, see --mean, --std and --resize."
        )


def _override(own: Config, fields: Mapping[str, Any]) -> None:
    if fields.get("bgr") not in (None, own.bgr):  # the statistics that stay must follow their colours
        own.mean.reverse()
        own.std.reverse()
    set_from(own, {k: [v] if k in ("mean", "std") and isinstance(v, Real) else v for k, v in fields.items()})
    if "mean" in fields and max(own.mean, default=0) > 1:
        warn(f"mean is {max(own.mean):g}, but pixels run from 0 to 1; for values in bytes, divide mean and std by 255.")
