"""Sets up a training run and carries it out. The model must state its own recipe."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from convnet.compiler.describing import describe_device
from convnet.compiler.optimizers import check_learning_rates
from convnet.data.images.config import image_streams, names_images, recordable
from convnet.data.text.config import keep_alphabet, text_streams
from convnet.formats import checkpoint
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.ignored import check_schedules, ignored_settings
from convnet.formats.pbtxt.precision import replaces_bfloat16
from convnet.formats.pbtxt.reader import run_base_folder
from convnet.formats.runs import files as runs
from convnet.formats.runs.history import Epoch, history_of
from convnet.formats.runs.saved import SavedRun, source_of
from convnet.inference.input_preprocessing import bind_to_run, inherit_from_pretrained
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.support.errors import concerning
from convnet.support.hdf5 import DamagedFile
from convnet.support.notices import log_progress, warn
from convnet.support.stopping import Stopped, StopSignals
from convnet.training import resuming
from convnet.training.averaging import Average, MovingAverage
from convnet.training.early_stopping import EarlyStopping
from convnet.training.loop import PreparedRun, TrainingLoop
from convnet.training.plateau import PlateauRule
from convnet.training.polyak import PolyakRing
from convnet.training.progress import Display, Progress, no_display
from convnet.training.settings import TrainingSettings, apply_settings, override_model, read_model
from convnet.training.trainer import Trainer
from cudamat.runtime.devices import get_device


@dataclass(frozen=True)
class TrainingResult:
    """Holds how far a run came, and where it was saved. A run that was stopped during its set-up has no files."""

    is_finished: bool
    step: int = 0
    checkpoint: Path | None = None
    model: Path | None = None  # the saved .pbtxt, which loads that checkpoint
    best_step: int | None = None  # the step that validated best, if this call knows of one
    signal: int | None = None  # the signal that this process received, if any

    @property
    def history(self) -> list[Epoch]:
        """Reads a dict for each epoch, those before any resume included. See docs/reference/files.md."""
        return history_of(self.checkpoint) if self.checkpoint else []


def run_training(
    settings: TrainingSettings,
    ranks: Ranks = SINGLE_PROCESS,
    display: Display = no_display,
    model: schema.Model | None = None,
) -> TrainingResult:
    """Trains a model to its last step or an early stop, and saves the run. `model` is the file, if it is read.

    In the main thread, SIGINT, SIGTERM and SIGHUP make it save and return early, with `is_finished` false.
    """
    with StopSignals() as signals, contextlib.ExitStack() as cleanup:
        try:
            with ranks.stopping_on(signals), ranks.together():
                model = override_model(model, settings) if model else read_model(settings)
                base_folder = _relocate_saved_model(model, settings.model)
                if settings.output:
                    model.checkpoint_dir = recordable(settings.output)
                prepared = _prepare(model, settings, ranks)
                cleanup.callback(prepared.trainer.close)
        except Stopped:
            log_progress("Stopped before the first step.")
            return TrainingResult(is_finished=False, signal=signals.received)
        return _train(prepared, model, settings.model, base_folder, display, signals)


def _relocate_saved_model(model: schema.Model, path: Path) -> Path:
    """Makes a run's saved model write its next run beside itself. Returns the folder that its paths start from."""
    if not (base_folder := run_base_folder(model, path)):
        return Path.cwd()
    model.checkpoint_dir = str(path.parent)
    return base_folder


def _prepare(model: schema.Model, settings: TrainingSettings, ranks: Ranks) -> PreparedRun:
    """Prepares the run. When resuming, it falls back from a damaged checkpoint to the one that preceded it."""
    has_default_augmentation = (
        isinstance(settings.train, Path) and names_images(settings.train) and not image_streams(model.train_dataset)
    )
    apply_settings(model, settings)
    source = resuming.starting_run(model, settings)
    if has_default_augmentation and source and source.model:
        resuming.keep_augmentation(model, source.model)
        settings.recipe.augment(model)
    while True:
        try:
            with ranks.together():
                return _prepare_from(source, model, settings, ranks)
        except DamagedFile as error:
            if not (source and settings.resume):
                raise
            source = resuming.run_before(source.checkpoint, model, error)


def _prepare_from(
    source: SavedRun | None, model: schema.Model, settings: TrainingSettings, ranks: Ranks
) -> PreparedRun:
    """Compiles the model, and loads the state of the run `source` or else initializes the weights."""
    position = checkpoint.position_in(source.checkpoint) if source else checkpoint.Position()
    device = get_device(settings.device)
    if source:
        bind_to_run(model, settings.model, source, is_whole=True)
    elif text_streams(model.train_dataset) and model.pretrained_model:
        keep_alphabet(model, SavedRun(Path(model.pretrained_model)).model)
    else:
        inherit_from_pretrained(model)
    ranks.require_equal((source and source.checkpoint.name, position.iteration), "the checkpoint to resume")
    ranks.require_equal(model.SerializeToString(deterministic=True), "the model or its data configs")
    trainer = Trainer(model, device, settings.origins, settings.options, position.chunking, ranks)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(trainer.close)
        with concerning(settings.model):
            check_learning_rates(trainer.model, trainer.network.parameters)
            check_schedules(model)
            plateau, average = PlateauRule(trainer.network), _average_for(trainer)
            if not source:
                initialize(trainer.store, trainer.model)
        record = trainer.record()
        early_stopping = EarlyStopping(trainer.network, record)
        if source:
            resuming.check_data(source, model, record, settings)
            checkpoint.load(source.checkpoint, trainer.store)
            if trainer.store.loss_scale and resuming.has_other_training_data(source, record):
                trainer.store.loss_scale.restart()
        if ranks.count > 1:  # Different machines may round the initial weights differently.
            trainer.store.restore(ranks.broadcast_from_first(trainer.store.snapshot))
        average.start(source.checkpoint if source else None)
        on_failure.pop_all()
    return PreparedRun(trainer, plateau, early_stopping, average, early_stopping.continuing(position), record, source)


def _average_for(trainer: Trainer) -> Average:
    if trainer.model.polyak_after > 0:
        return PolyakRing(trainer.model, trainer.store)
    return MovingAverage(trainer.store) if trainer.store.ema else Average(trainer.store)


def _train(
    prepared: PreparedRun,
    model: schema.Model,
    model_path: Path,
    base_folder: Path,
    display: Display,
    signals: StopSignals,
) -> TrainingResult:
    """Runs the loop. `model` is as the user wrote it, whereas the trainer's copy has its epochs converted to steps."""
    trainer, source, position = prepared.trainer, prepared.source, prepared.position
    first_step, last_step, batch_size = position.iteration, trainer.model.max_iter, trainer.feed.combined_batch_size
    resuming.warn_if_batch_size_changes(position.batch_size, batch_size, batch_size // trainer.feed.batch_size)
    stops_early = position.stops_early(model.early_stopping)
    if source and (stops_early or first_step >= last_step + position.owes_validation):
        state, limit = (
            ("stopped early at step {}", "early_stopping") if stops_early else ("is at step {} already", "--max-iter")
        )
        log_progress(f"{source.checkpoint} {state.format(first_step)}; to continue, raise {limit}.")
        return TrainingResult(True, first_step, source.checkpoint, source.model_path if source.model else None)
    with concerning(model_path):
        files = trainer.ranks.broadcast_from_first(
            lambda: runs.RunFiles(trainer.network, base_folder, source_of(model, model_path))
        )

    for sentence in ignored_settings(model):
        warn(sentence)
    if source and source.model:
        resuming.warn_if_schedule_moves(trainer.model, trainer.network.parameters, source.model.max_iter)
    with display(trainer.network, first_step, last_step) as update_bar:
        _log_start(prepared)
        progress = Progress(trainer, first_step, update_bar)
        loop = TrainingLoop(prepared, files, progress, signals)
        loop.run()
        step, best_step = loop.position.iteration, loop.best.step
        if loop.position.stops_early(patience := model.early_stopping):
            log_progress(f"Early stopping: no improvement in {patience} validation{'s' * (patience > 1)}.")
        if skipped := trainer.skipped_steps():
            log_progress(
                f"Loss scaling skipped {skipped:,} of {step - first_step:,} steps, whose gradients overflowed."
            )
        log_progress(f"Saved step {step} in {files.checkpoint}; {files.model.name} beside it loads it.")
        if prepared.average.is_on:
            log_progress(f"For the averaged weights, give --weights {files.average}.")
        if best_step is not None and trainer.model.load_best:
            log_progress(f"Step {best_step} validated best, so its weights are the ones that are loaded.")
        elif best_step not in (None, step):
            log_progress(f"Step {best_step} validated best; for its weights, give --weights {files.best}.")
        if not loop.is_finished:
            log_progress("Stopped early. To continue, run the same command with --resume.")
    return TrainingResult(loop.is_finished, step, files.checkpoint, files.model, best_step, signals.received)


def _log_start(prepared: PreparedRun) -> None:
    trainer = prepared.trainer
    ranks, feed = trainer.ranks, trainer.feed
    log_progress(describe_device(trainer.device, trainer.precision))
    if replaces_bfloat16(trainer.device, trainer.model):
        log_progress("This GPU has no bfloat16 tensor cores, so float16 with loss scaling replaces bfloat16.")
    if (job := ranks.describe()) or feed.batches_per_step > 1:
        batches = ranks.count * feed.batches_per_step
        log_progress(f"{job} A step takes {batches} x {feed.batch_size} = {feed.combined_batch_size} samples.".lstrip())
    if trainer.has_images:
        log_progress(f"Training on {feed.rows:,} images, in batches of {feed.combined_batch_size}.")
    for sentence in trainer.preparation:
        log_progress(sentence)
    if prepared.source:
        log_progress(f"Resuming from step {prepared.position.iteration} of {prepared.source.checkpoint}.")
