"""Defines the settings of a training run, and applies them to its model."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from convnet.compiler.options import Options
from convnet.data.arrays import Arrays
from convnet.data.images.config import image_dataset, image_streams, names_images
from convnet.data.labeled import Data, dataset_for
from convnet.data.plain import without_augmentation
from convnet.data.tables.reader import Columns
from convnet.data.text.config import names_text, train_on_text, validate_on_text
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.writer import set_from
from convnet.inference.input_preprocessing import with_overrides
from convnet.inference.opening import as_pair, resized, select_engines, set_precision
from convnet.ir.weights import Weights
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.training.recipe import Recipe, is_count
from convnet.training.trainer import Origins


@dataclass(frozen=True)
class TrainingSettings:
    """Holds what `convnet train` takes. A setting that is None leaves the choice to the model's file.

    `train` and `valid` each name a data config, a folder of class folders, a table of images and labels, or a text; or
    they hold arrays. `output` replaces the model's checkpoint_dir, and `names` the files' names in messages.
    """

    model: Path
    train: Data | None = None
    valid: Data | None = None
    _: KW_ONLY
    device: str | None = None
    precision: str | None = None
    engine: str | None = None
    max_iter: int | None = None
    batch_size: int | None = None  # per rank
    resume: bool = False
    allow_changed_data: bool = False
    skip_bad: bool = False  # whether to skip images that cannot be read
    bit_depth: int | None = None  # of 16-bit images
    columns: Columns = field(default_factory=Columns)
    options: Options = field(default_factory=Options)
    recipe: Recipe = field(default_factory=Recipe)
    input_size: int | tuple[int, int] | None = None
    preprocessing: Mapping[str, Any] | None = None
    output: Path | None = None
    names: Origins | None = None

    def __post_init__(self) -> None:
        for name in ("max_iter", "batch_size", "bit_depth"):
            if (value := getattr(self, name)) is not None and not is_count(value, 1):
                raise ConvnetError(f"{name} is {value!r:.60}; it must be a whole number of 1 or more.")
        if self.max_iter and self.recipe.epochs:
            raise ConvnetError("--epochs and --max-iter both give the length; leave one out.")
        if self.valid and self.recipe.hold_out:
            raise ConvnetError("there is validation data, so nothing need be held out; leave out --hold-out.")

    @property
    def origins(self) -> Origins:
        """Returns what error messages call the model and its datasets."""
        train, valid = self.train or f"{self.model}: train_dataset", self.valid or f"{self.model}: valid_dataset"
        return self.names or Origins(str(self.model), str(train), str(valid))


def read_model(settings: TrainingSettings) -> schema.Model:
    """Reads the model's file, and applies `override_model`."""
    return override_model(read_config(settings.model, schema.Model), settings)


def override_model(model: schema.Model, settings: TrainingSettings) -> schema.Model:
    """Gives the model the settings' input, precision and engines, and returns it."""
    if size := as_pair(settings.input_size):
        with concerning(settings.model):
            resized(Network(model), size)
    if settings.preprocessing:
        with_overrides(Imported(network := Network(model), Weights(network.parameters), {}), settings.preprocessing)
    set_precision(model, settings.precision)
    select_engines(model, settings.model, settings.engine, settings.device)
    return model


def apply_settings(model: schema.Model, settings: TrainingSettings) -> None:
    """Writes the settings' data, batch size, recipe and run length into the model."""
    if isinstance(settings.train, Path) and names_text(model, settings.train):
        train_on_text(model, settings.train, has_validation=bool(settings.valid))
    elif settings.train:
        _set_dataset(model, model.train_dataset, settings.train, settings.model, is_for_training=True)
    if isinstance(settings.valid, Path) and names_text(model, settings.valid):
        validate_on_text(model, settings.valid)
    elif settings.valid:
        _set_dataset(model, model.valid_dataset, settings.valid, settings.model, is_for_training=False)
    if settings.batch_size and model.HasField("train_dataset"):
        model.train_dataset.batch_size = settings.batch_size
    _apply_image_settings(model, settings)
    if settings.recipe.hold_out and model.HasField("train_dataset"):
        _hold_out(model, settings.recipe.hold_out)
    with concerning(settings.model):
        settings.recipe.apply(model)
    if settings.max_iter:
        model.max_iter = settings.max_iter
        model.ClearField("max_epochs")
    if model.max_iter < 1 and model.max_epochs <= 0:
        raise ConvnetError(
            f"{settings.model}: how long to train? Set max_epochs or max_iter (in batches), or give --max-iter."
        )


def _hold_out(model: schema.Model, fraction: float) -> None:
    """Validates on a part of the training data, in every epoch unless the model says how often."""
    train = model.train_dataset
    train.hold_out = fraction
    model.valid_dataset.CopyFrom(without_augmentation(train, train.batch_size))
    set_from(
        model.valid_dataset,
        {"is_held_out": True, "batch_size": train.batch_size if train.HasField("batch_size") else None},
    )
    if not (model.HasField("validate_after") or model.HasField("validate_after_epochs")):
        model.validate_after_epochs = 1


def _set_dataset(
    model: schema.Model, dataset: schema.DatasetConfig, path: Data, model_path: Path, is_for_training: bool
) -> None:
    if isinstance(path, Arrays):
        batch_size = dataset.batch_size if dataset.HasField("batch_size") else None
        with concerning(model_path):
            dataset.CopyFrom(dataset_for(Network(model), path, is_for_training))
        set_from(dataset, {"batch_size": batch_size})
    elif names_images(path):
        with concerning(model_path):
            dataset.CopyFrom(image_dataset(model, dataset, path, is_for_training))
    else:
        dataset.CopyFrom(read_config(path, schema.DatasetConfig))
    dataset.SetInParent()


def _apply_image_settings(model: schema.Model, settings: TrainingSettings) -> None:
    streams = image_streams(model.train_dataset) + image_streams(model.valid_dataset)
    given = {"image_column": settings.columns.image, "label_column": settings.columns.label}
    for name, value in (given | {"skip_bad": settings.skip_bad}).items():
        if not value:
            continue
        if not streams and name == "skip_bad":
            warn("--skip-bad has no effect without images.")
        elif not streams:
            raise ConvnetError(f"--{name.replace('_', '-')} is for a table of images; set {name} in the data config.")
        for stream in streams:
            setattr(stream, name, value)
    if settings.bit_depth:
        computed = {edge.dest for edge in model.edge}
        for layer in (layer for layer in model.layer if layer.name not in computed):
            layer.preprocessing.bit_depth = settings.bit_depth
