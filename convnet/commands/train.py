"""`convnet train`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from convnet import checkpoint, runs, summary
from convnet.commands.common import read_model, warn_of_idle_settings
from convnet.config import schema
from convnet.config.defaults import merged_optimizer
from convnet.config.reader import read_config
from convnet.config.schema import Config, enum_name
from convnet.data.photo_config import names_photos, photo_dataset, photo_streams
from convnet.errors import ConvnetError, concerning
from convnet.initialization import initialize
from convnet.notices import warn
from convnet.options import Options
from convnet.parameters import Parameter
from convnet.training.loop import TrainingLoop
from convnet.training.plateau import PlateauRule
from convnet.training.progress import Progress
from convnet.training.trainer import Origins, Trainer
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    console, (written, origins) = summary.open_console(), _read_configs(arguments)
    start = _starting_checkpoint(written, arguments, console)
    options = Options.from_flags(arguments)
    with contextlib.closing(Trainer(written, get_device(arguments.device), origins, options)) as trainer:
        return _train(trainer, written, start, arguments.model, console)


def _train(trainer: Trainer, written: Config, start: Path | None, model_path: Path, console: Console) -> int:
    model = trainer.model
    trained = runs.model_beside(start) if start else None
    if trained and (changed := [own for own in runs.other_classes(trainer.network, trained) if own.config.class_name]):
        raise ConvnetError(
            f"{start} was trained with other classes in {changed[0].label}; to learn these, start afresh, under "
            "another name or checkpoint_dir."
        )
    position = checkpoint.load(start, trainer.store) if start else checkpoint.Position()
    with concerning(model_path):
        plateau = PlateauRule(trainer.network)
        if not start:
            initialize(trainer.store, model)
        if position.iteration >= model.max_iter:
            console.print(f"{start} is at step {position.iteration} already; to go on, raise --max-iter.")
            return 0
        files = runs.RunFiles(trainer.network, Path(model.checkpoint_dir))

    warn_of_idle_settings(written)
    if trained:
        _warn_if_a_cosine_moves(model, trainer.network.parameters, trained.max_iter)
    if not any(rule.rate or rule.minimum_rate for rule in trainer.store.rules.values()):
        warn("every learning rate is 0, so nothing will change; set epsilon in default_weight_optimizer.")
    console.print(summary.layer_table(trainer.network))
    with Progress(console, trainer.tallies, trainer.feed.batch_size, position.iteration, model.max_iter) as progress:
        progress.say(summary.device_line(trainer.device, trainer.precision))
        if trainer.has_photos:
            progress.say(f"Training on {trainer.feed.rows:,} photos, in batches of {trainer.feed.batch_size}.")
        if start:
            progress.say(f"Resuming from step {position.iteration} of {start}.")
        loop = TrainingLoop(trainer, plateau, position, files, progress)
        signal = loop.run()
        progress.say(
            f"Saved step {loop.position.iteration} in {files.checkpoint}; {files.model.name} beside it loads it."
        )
        if signal:
            progress.say("Stopped early. To go on, run the same command with --resume.")
    return 128 + signal if signal else 0


def _read_configs(arguments: Namespace) -> tuple[Config, Origins]:
    """The model, with what the command line says put into it."""
    paths = {"train_dataset": arguments.train, "valid_dataset": arguments.valid}
    model, origins = read_model(arguments), [str(arguments.model)]
    for field, path in paths.items():
        origins.append(str(path or f"{arguments.model}: {field}"))
        if path and names_photos(path):
            with concerning(arguments.model):
                dataset = photo_dataset(model, getattr(model, field), path, is_for_training=field == "train_dataset")
        elif path:
            dataset = read_config(path, schema.DatasetConfig)
        if path:
            getattr(model, field).CopyFrom(dataset)
            getattr(model, field).SetInParent()
    if arguments.batch_size and model.HasField("train_dataset"):
        model.train_dataset.batch_size = arguments.batch_size
    if arguments.skip_bad:
        streams = photo_streams(model.train_dataset) + photo_streams(model.valid_dataset)
        if not streams:
            warn("--skip-bad has no effect without photos.")
        for stream in streams:
            stream.skip_bad = True
    if arguments.max_iter:
        model.max_iter = arguments.max_iter
        model.ClearField("max_epochs")
    if model.max_iter < 1 and model.max_epochs <= 0:
        raise ConvnetError(
            f"{arguments.model}: how long to train? Set max_epochs or max_iter (in batches), or give --max-iter."
        )
    return model, Origins(*origins)


def _warn_if_a_cosine_moves(model: Config, parameters: Iterable[Parameter], end: int) -> None:
    optimizers = (merged_optimizer(model, p.owner, p.role) for p in parameters if p.learns)
    follows_the_end = any(
        enum_name(o, "epsilon_decay") == "COSINE" and o.epsilon_decay_timescale <= 0 for o in optimizers
    )
    if follows_the_end and end != model.max_iter:
        warn(f"the COSINE was to end at step {end}, and now ends at step {model.max_iter}, so the rate jumps.")


def _starting_checkpoint(model: Config, arguments: Namespace, console: Console) -> Path | None:
    if not arguments.resume:
        return runs.own_checkpoint(model, arguments.model)
    folder = Path(model.checkpoint_dir)
    saved = (runs.saved_runs(model, arguments.model.parent) if model.timestamp else {}) | runs.saved_runs(model, folder)
    if not saved:
        if not model.timestamp:
            console.print(f"'{folder}' has no checkpoint of '{model.name}' to resume: starting afresh.", soft_wrap=True)
        return runs.own_checkpoint(model, arguments.model)
    stamp, path = max(saved.items())
    model.timestamp[:] = [stamp]
    if trained := runs.model_beside(path):  # the timestamps before it only say which logs belong together
        model.timestamp[:] = trained.timestamp
    return path
