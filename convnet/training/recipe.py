"""Defines the recipe that a caller may state, checks it, and writes it into a model. See docs/guides/fine-tuning.md."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from convnet.data.labeled import read_targets
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.defaults import DEFAULT_OF_ROLE
from convnet.formats.pbtxt.layer import Layer
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.schema import MIXING_FIELDS, SAMPLE_AUGMENTATION, enum_name
from convnet.formats.pbtxt.writer import set_from
from convnet.support.errors import ConvnetError, suggestion
from convnet.training.fine_tuning import freeze_up_to

BALANCED = "balanced"
MAX_COUNT = 2**31 - 1
MODEL_FIELDS = ("seed", "ema_decay", "layer_decay", "accumulate_steps", "early_stopping")
# Each range of numbers, with the settings that have it.
RANGES = {
    "a number above 0": (lambda x: x > 0, ("epochs", "lr")),
    "a number of 0 or more": (lambda x: x >= 0, ("weight_decay", "mixup", "cutmix")),
    "a number from 0 to 1": (lambda x: 0 <= x <= 1, ("color_jitter", "random_erasing", "mix_probability")),
    "a number above 0, and at most 1": (lambda x: 0 < x <= 1, ("min_crop_area", "layer_decay")),
    "a number from 0 to below 1": (lambda x: 0 <= x < 1, ("hold_out", "ema_decay", "label_smoothing")),
    "a whole number of 0 or more": (lambda x: is_count(x, 0), ("seed", "early_stopping")),
    "a whole number of 1 or more": (lambda x: is_count(x, 1), ("accumulate_steps",)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Holds how to train. A setting that is None leaves the choice to the model, or to the default recipe."""

    epochs: float | None = None
    lr: float | None = None
    weight_decay: float | None = None
    label_smoothing: float | None = None
    min_crop_area: float | None = None
    flip: bool | None = None
    color_jitter: float | None = None
    trivial_augment: bool | None = None
    random_erasing: float | None = None
    mixup: float | None = None
    cutmix: float | None = None
    mix_probability: float | None = None
    ema_decay: float | None = None
    class_weights: str | Sequence[float] | Mapping[Any, float] | None = None
    layer_decay: float | None = None
    accumulate_steps: int | None = None
    early_stopping: int | None = None
    freeze: bool | str | None = None
    hold_out: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for wanted, (is_within, names) in RANGES.items():
            for name, value in self._given(names).items():
                is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
                if not (is_number and is_within(value)):
                    raise ConvnetError(f"{name} is {value!r:.60}; it must be {wanted}.")
        for name, value in self._given(("flip", "trivial_augment", "freeze")).items():
            if not isinstance(value, bool | np.bool_) and not (name == "freeze" and isinstance(value, str)):
                others = ", or the name of the last layer to freeze" * (name == "freeze")
                raise ConvnetError(f"{name} is {value!r:.60}; it must be True or False{others}.")

    def apply(self, model: schema.Model) -> None:
        """Writes the stated settings into a model that has its training data, except for `hold_out`."""
        set_from(model, self._given(MODEL_FIELDS))
        if self.epochs:
            set_from(model, {"max_epochs": self.epochs, "max_iter": None})
        self._set_optimizers(model)
        if self.freeze not in (None, False):
            freeze_up_to(Network(model), self.freeze if isinstance(self.freeze, str) else "")
        if not model.HasField("train_dataset"):
            return
        self.augment(model)
        if self.label_smoothing is not None:
            Network(model).last_output.config.label_smoothing = self.label_smoothing
        if self.class_weights is not None:
            weights = _class_weights(network := Network(model), self.class_weights)
            set_from(network.last_output.config, {"class_weight": weights})

    def augment(self, model: schema.Model) -> None:
        """Writes the stated augmentation into the training data."""
        set_from(model.train_dataset, self._given(MIXING_FIELDS))
        if self._given((*SAMPLE_AUGMENTATION, "flip", "min_crop_area")):
            network = Network(model)
            for stream in model.train_dataset.data_config:
                if network.layer(stream.layer_name).is_input:
                    self._augment(stream)

    def _given(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def _set_optimizers(self, model: schema.Model) -> None:
        """Replaces the defaults' learning rate and weight decay, and any other that is not 0."""
        for field, value in (("epsilon", self.lr), ("l2_decay", self.weight_decay)):
            if value is None:
                continue
            setattr(model.default_weight_optimizer, field, value)
            owners: list[Any] = [*model.layer, *model.edge]
            own = [(owner, f"{role}_optimizer") for owner in owners for role in DEFAULT_OF_ROLE]
            for owner, name in [(model, "default_bias_optimizer"), *own]:
                if hasattr(owner, name) and getattr(getattr(owner, name), field):
                    setattr(getattr(owner, name), field, value)

    def _augment(self, stream: schema.DataStreamConfig) -> None:
        set_from(stream, {name: value or None for name, value in self._given(SAMPLE_AUGMENTATION).items()})
        if self.flip is not None:
            set_from(stream, {"can_flip": bool(self.flip) or None})
        if self.min_crop_area is not None:
            crops = self.min_crop_area < 1
            if crops and enum_name(stream, "data_type") != "PHOTOS":
                raise ConvnetError("min_crop_area needs image files, Pillow images or uint8 images; leave it out.")
            set_from(
                stream, {"random_resized_crop": crops or None, "min_crop_area": self.min_crop_area * crops or None}
            )


def is_count(value: object, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= MAX_COUNT


def _class_weights(network: Network, given: str | Sequence[float] | Mapping[Any, float]) -> list[float]:
    output = network.last_output
    if not (output.has_labels or output.has_masks or output.activation == "LOGISTIC"):
        raise ConvnetError(
            f"class_weights need classes or tags, which {output.label} does not predict; leave them out."
        )
    if isinstance(given, str) and given == BALANCED:
        return _balanced(output, read_targets(network, network.model.train_dataset))
    if isinstance(given, Mapping):
        names = list(output.config.class_name) or list(map(str, range(output.classes)))
        by_name = {str(name): weight for name, weight in given.items()}
        if unknown := [name for name in by_name if name not in names]:
            raise ConvnetError(f"class_weights: there is no class '{unknown[0]}'. {suggestion(unknown[0], names)}")
        given = [by_name.get(name, 1) for name in names]
    weights = [] if isinstance(given, str | os.PathLike) or np.ndim(given) != 1 else list(np.asarray(given).tolist())
    if len(weights) != output.classes or not all(isinstance(weight, Real) for weight in weights):
        raise ConvnetError(
            f"class_weights is {given!r:.60}; give '{BALANCED}', a number for each of the {output.classes} classes, or "
            "a dict of weights by class name."
        )
    return weights


def _balanced(output: Layer, targets: np.ndarray) -> list[float]:
    """Returns the weights that make every class, or both sides of every tag, count equally. An absent one gets 1."""
    if output.has_labels or output.has_masks:
        counts = np.bincount(targets[(targets >= 0) & (targets < output.classes)].astype(int), minlength=output.classes)
        wanted = np.full(output.classes, counts.sum() / max(np.count_nonzero(counts), 1))
    else:
        counts, wanted = (targets > 0.5).sum(axis=0), ((targets >= 0) & (targets <= 0.5)).sum(axis=0)
    return np.where((counts > 0) & (wanted > 0), wanted / counts.clip(1), 1).tolist()
