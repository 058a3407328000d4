"""Defines the settings of a training run, and applies them to its model."""

from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from convnet.compiler.options import Options
from convnet.data.images.config import image_dataset, image_streams, names_images
from convnet.data.tables.reader import Columns
from convnet.data.text.config import names_text, train_on_text, validate_on_text
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.reader import read_config
from convnet.inference.opening import is_foreign, select_engines, set_precision
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.support.terminal import shell_command
from convnet.training.trainer import Origins


@dataclass(frozen=True)
class TrainingSettings:
    """Holds what `convnet train` takes. A setting that is None leaves the choice to the model's file.

    `train` and `valid` each name a data config, a folder of class folders, a table of images and labels, or a text.
    """

    model: Path
    train: Path | None = None
    valid: Path | None = None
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

    @property
    def origins(self) -> Origins:
        """Returns what error messages call the model and its datasets."""
        train, valid = self.train or f"{self.model}: train_dataset", self.valid or f"{self.model}: valid_dataset"
        return Origins(str(self.model), str(train), str(valid))


def read_model(settings: TrainingSettings) -> schema.Model:
    """Reads the model's file, and sets its precision and its engines."""
    if is_foreign(str(settings.model)):
        command = shell_command(["convnet", "import", settings.model, "--classes", "FOLDER"])
        raise ConvnetError(f"this needs a .pbtxt; first run `{command}`.")
    model = read_config(settings.model, schema.Model)
    set_precision(model, settings.precision)
    select_engines(model, settings.model, settings.engine, settings.device)
    return model


def apply_settings(model: schema.Model, settings: TrainingSettings) -> None:
    """Writes the settings' data, batch size and run length into the model."""
    if settings.train and names_text(model, settings.train):
        train_on_text(model, settings.train, has_validation=bool(settings.valid))
    elif settings.train:
        _set_dataset(model, model.train_dataset, settings.train, settings.model, is_for_training=True)
    if settings.valid and names_text(model, settings.valid):
        validate_on_text(model, settings.valid)
    elif settings.valid:
        _set_dataset(model, model.valid_dataset, settings.valid, settings.model, is_for_training=False)
    if settings.batch_size and model.HasField("train_dataset"):
        model.train_dataset.batch_size = settings.batch_size
    _apply_image_settings(model, settings)
    if settings.max_iter:
        model.max_iter = settings.max_iter
        model.ClearField("max_epochs")
    if model.max_iter < 1 and model.max_epochs <= 0:
        raise ConvnetError(
            f"{settings.model}: how long to train? Set max_epochs or max_iter (in batches), or give --max-iter."
        )


def _set_dataset(
    model: schema.Model, dataset: schema.DatasetConfig, path: Path, model_path: Path, is_for_training: bool
) -> None:
    if names_images(path):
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
