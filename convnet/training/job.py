"""Trains any model on any data. `train_model` is what `convnet.train` and `convnet train` call."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from convnet.compiler.options import Options
from convnet.data.arrays import Arrays
from convnet.data.contents import (
    Contents,
    check_trainable,
    contents_of,
    has_masks,
    image_and_target_streams,
    of_config,
    typical_size,
)
from convnet.data.images.checking import check_images
from convnet.data.images.rows import default_batch_size
from convnet.data.labeled import Data, is_config
from convnet.data.tables.reader import Columns
from convnet.formats.draft import Imported
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.parser import INPUT_PATHS
from convnet.formats.pbtxt.preprocessing import is_image
from convnet.formats.pbtxt.reader import complete, read_config
from convnet.formats.pbtxt.tasks import check_task, stated_task, task_of
from convnet.formats.runs.saved import runs_in
from convnet.inference.input_preprocessing import require_scale
from convnet.inference.opening import ModelSource, is_model_file
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import log_progress, muted, note
from convnet.support.stopping import Stopped, StopSignals
from convnet.support.tasks import REGRESSION, SEGMENTATION
from convnet.training import adapting
from convnet.training.adapting import Adapted
from convnet.training.progress import Display, no_display
from convnet.training.recipe import Recipe
from convnet.training.run import TrainingResult, run_training
from convnet.training.run_folder import check_output, keep_target_scale, prepared_folder
from convnet.training.settings import TrainingSettings, apply_settings, override_model
from convnet.training.trainer import Origins

HOLD_OUT = 0.1
MAX_MASK_SIDE, MASK_BATCH_SIZE = 512, 8
MAX_LISTED_NAMES = 8
RECIPE_OPTIONS = tuple(field.name for field in dataclasses.fields(Recipe))
SETTINGS_OPTIONS = (
    *("device", "precision", "engine", "max_iter", "batch_size", "input_size", "preprocessing"),
    *("resume", "allow_changed_data", "skip_bad", "bit_depth"),
)
OPTIONS = (
    *(*RECIPE_OPTIONS, *SETTINGS_OPTIONS, "task", "class_names", "output", "weights"),
    *("image_column", "label_column", "deterministic", "no_fuse"),
)


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds all that a caller asks for. `settings.model` names the model, unless the caller has `built` one."""

    settings: TrainingSettings
    built: schema.Model | None = None
    weights: Path | None = None
    task: str | None = None
    class_names: Sequence[str] | None = None

    @classmethod
    def of(cls, model: Path | schema.Model, train: Data | None, valid: Data | None, given: Mapping[str, Any]) -> "Job":
        """Takes any of the `OPTIONS` by name. One that is None counts as not given."""
        given = {name: value for name, value in given.items() if value is not None}
        paths = {name: Path(given[name]).expanduser() for name in ("output", "weights") if name in given}
        settings = TrainingSettings(
            model if isinstance(model, Path) else Path(model.name),
            train,
            valid,
            columns=Columns.given(given.get("image_column"), given.get("label_column")),
            options=Options(fuse=not given.get("no_fuse"), deterministic=bool(given.get("deterministic"))),
            recipe=Recipe(**{name: given[name] for name in RECIPE_OPTIONS if name in given}),
            output=paths.get("output"),
            **{name: given[name] for name in SETTINGS_OPTIONS if name in given},
        )
        built = None if isinstance(model, Path) else model
        return cls(settings, built, paths.get("weights"), given.get("task"), given.get("class_names"))


def train_model(job: Job, ranks: Ranks = SINGLE_PROCESS, display: Display = no_display) -> TrainingResult:
    """Trains a .pbtxt that states a recipe as it is written. Any other model is first fitted to the data."""
    settings = job.settings
    check_task(job.task)
    if settings.output:
        check_output(settings.output)
    if job.built and job.weights:
        raise ConvnetError("--weights go with a model's file; `write` the Builder, and name that file.")
    with contextlib.ExitStack() as folder:
        with StopSignals() as signals:
            try:
                with ranks.stopping_on(signals), ranks.together():
                    model = _untrained_model(job)
                    is_complete = model is not None and _is_complete(job, model)
                    ranks.require_equal(is_as_written := is_complete and not job.built, "the model")
                    if is_as_written:
                        prepared = settings
                    else:
                        prepared = ranks.broadcast_from_first(lambda: _prepare(job, model, is_complete, folder))
            except Stopped:
                log_progress("Stopped before the first step.")
                return TrainingResult(is_finished=False, signal=signals.received)
        return run_training(prepared, ranks, display, model if is_as_written else None)


def _untrained_model(job: Job) -> schema.Model | None:
    """Returns the Builder's model or the .pbtxt, or None for a model that comes with its weights."""
    if model := copy.deepcopy(job.built):
        with concerning(job.settings.model):
            complete(model, Path(model.name))
        return model
    is_file = is_model_file(str(job.settings.model)) and not job.weights
    return read_config(job.settings.model, schema.Model) if is_file else None


def _is_complete(job: Job, model: schema.Model) -> bool:
    """Returns whether the model states its own recipe. A file that states a part of one must state the rest too."""
    parts = adapting.states_learning_rate(model), adapting.states_length(model)
    if is_complete := all(parts) if job.built else any(parts) or not _has_labeled_data(model, job.settings):
        _check_own(job, model)
    return is_complete


def _prepare(job: Job, model: schema.Model | None, is_complete: bool, folder: contextlib.ExitStack) -> TrainingSettings:
    """Writes the model with its data and its recipe into a folder, and returns the settings that train it."""
    settings = job.settings
    if model and is_complete:
        adapted = Adapted(override_model(model, settings))
        apply_settings(model, settings)
        model.checkpoint_dir, model.load_best = model.checkpoint_dir or "runs", True
    else:
        adapted = _adapt(job, model)
        if not (model and any(layer.target_std for layer in model.layer)):
            keep_target_scale(adapted.model, settings.output, settings.resume)
    for _, message, field, value in list(schema.set_fields(adapted.model)):  # They are read from another folder.
        if field.name in INPUT_PATHS and os.path.exists(value) and not (adapted.weights and message is adapted.model):
            setattr(message, field.name, str(Path(value).absolute()))
    path = folder.enter_context(prepared_folder(settings.output, *adapted, settings.resume))
    if has_runs := bool(runs_in([path.parent], adapted.model.name)):
        note(f"'{path.parent}' holds a run of this model, so that run is continued.")
    data = str(settings.train or settings.origins.train)
    return TrainingSettings(
        path,
        device=settings.device,
        resume=has_runs,
        allow_changed_data=settings.allow_changed_data,
        options=settings.options,
        names=Origins(str(settings.model), data, str(settings.valid or data)),
    )


def _has_labeled_data(model: schema.Model, settings: TrainingSettings) -> bool:
    """Returns whether the default recipe can serve a model file: it has one input and one output, and some data."""
    sources, destinations = ({getattr(edge, end) for edge in model.edge} for end in ("source", "dest"))
    is_plain = len(sources - destinations) == len(destinations - sources) == 1 and not model.timestamp
    is_sequence = any(layer.one_hot for layer in model.layer)
    return is_plain and not is_sequence and bool(settings.train or model.HasField("train_dataset"))


def _check_own(job: Job, model: schema.Model) -> None:
    """Refuses the arguments that would change the head of a model that states its own recipe."""
    remedy = "To fine-tune its trained weights with a new head, name them with --weights."
    if job.class_names is not None:
        raise ConvnetError(
            f"{job.settings.model} states its own recipe, so give its output class_name fields. {remedy}"
        )
    if job.task:
        with concerning(job.settings.model):
            own = task_of(Network(model))
        if own != job.task:
            raise ConvnetError(f"{job.settings.model} states its own recipe, and its output is for {own}. {remedy}")


def _adapt(job: Job, untrained: schema.Model | None) -> Adapted:
    settings, recipe = job.settings, job.settings.recipe
    if untrained:
        with concerning(settings.model):
            network = Network(override_model(untrained, settings))
        contents = _read_data(job, network, stated_task(network.last_output))
        with concerning(settings.model):
            adapted = adapting.from_scratch(network.model, contents)
    else:
        source = ModelSource(str(settings.model), job.weights, settings.input_size, settings.preprocessing)
        opened = source.open()
        contents = _read_data(job, opened.network)
        opened = _for_images(source, opened, settings, contents)
        with concerning(settings.model):
            adapted = adapting.for_fine_tuning(opened, contents, recipe.freeze)
        override_model(adapted.model, dataclasses.replace(settings, input_size=None, preprocessing=None))
        recipe = dataclasses.replace(recipe, freeze=None) if recipe.freeze in (True, "") else recipe
    with muted():  # Training lists the data again, and reports what it skips.
        _add_data(adapted.model, dataclasses.replace(settings, recipe=recipe), contents)
    names = ", ".join(contents.names[:MAX_LISTED_NAMES]) + ", ..." * (len(contents.names) > MAX_LISTED_NAMES)
    outputs = f"{contents.outputs:,} output{'s' * (contents.outputs > 1)}"
    note(f"The task is {contents.task}, with {outputs}{f': {names}' * bool(names)}.")
    return adapted


def _read_data(job: Job, network: Network, stated: str | None = None) -> Contents:
    """Finds the training data's task and classes, and checks the images of both sets.

    `stated` is the task that the model is written for.
    """
    settings, inputs = job.settings, [name for layer in network.inputs for name in (layer.name, *layer.config.alias)]
    with muted():
        task = job.task or (None if settings.train and has_masks(settings.train) else stated)
        if settings.train:
            contents = contents_of(settings.train, task, settings.columns, inputs)
        elif network.model.HasField("train_dataset"):
            contents = of_config(network.model.train_dataset, settings.origins.train, task, inputs)
        else:
            raise ConvnetError(
                f"there is no training data; name a folder, a table or a data config after {settings.model}."
            )
        contents = contents if job.class_names is None else contents.named(job.class_names)
        check_trainable(contents, settings.origins.train)
        paths = list(contents.paths)
        if settings.valid and contents.task != SEGMENTATION:
            paths += contents_of(settings.valid, contents.task, settings.columns, inputs, contents.names).paths
    if not (settings.skip_bad or (settings.train and is_config(settings.train))):
        check_images(paths)
    return contents


def _for_images(source: ModelSource, opened: Imported, settings: TrainingSettings, contents: Contents) -> Imported:
    """Returns the network at the size of float arrays, which are not resized, or of a segmentation's images."""
    data, layer = settings.train, opened.network.inputs[0]
    are_floats = isinstance(data, Arrays) and data.are_floats
    if data and not (are_floats or is_config(data)):
        with concerning(source.name):
            require_scale(opened, layer)
    if source.input_size or not (data and is_image(layer) and (are_floats or contents.task == SEGMENTATION)):
        return opened
    if not (size := typical_size(data, contents)) or size == layer.shape[:2]:
        return opened
    if not are_floats and max(size) > MAX_MASK_SIDE:
        height, width = (max(round(side * MAX_MASK_SIDE / max(size)), 1) for side in size)
        size = height, width
    with muted():
        return dataclasses.replace(source, input_size=size).open()


def _add_data(model: schema.Model, settings: TrainingSettings, contents: Contents) -> None:
    """Gives the model its datasets and the caller's recipe."""
    recipe = settings.recipe
    if recipe.hold_out is None and not (settings.valid or model.HasField("valid_dataset")):
        recipe = dataclasses.replace(recipe, hold_out=HOLD_OUT)
    apply_settings(model, dataclasses.replace(settings, recipe=Recipe()))
    network = Network(model)
    ends, train = (network.inputs[0].name, network.last_output.name), model.train_dataset
    for dataset, origin in ((train, settings.origins.train), (model.valid_dataset, settings.origins.valid)):
        if len(dataset.data_config) == 2:  # A data config cannot know the names of an imported network's layers.
            for stream, name in zip(image_and_target_streams(dataset, origin, ends[:1]), ends, strict=True):
                stream.layer_name = name
    if not train.HasField("batch_size") and (contents.task == SEGMENTATION or not contents.paths):
        size = default_batch_size(max(int(contents.samples * (1 - (recipe.hold_out or 0))) - 1, 1))
        train.batch_size = min(size, MASK_BATCH_SIZE) if contents.task == SEGMENTATION else size
    if not train.HasField("randomize_gpu"):
        train.randomize_gpu = True
    apply_settings(model, TrainingSettings(settings.model, recipe=recipe, max_iter=settings.max_iter))
    if not model.HasField("valid_dataset"):
        model.ClearField("validate_after_epochs")
    if contents.task == REGRESSION:
        with concerning(settings.origins.train):
            adapting.standardize_targets(model)
