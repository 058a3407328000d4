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
from convnet.data.text_config import keep_alphabet, names_text, text_streams, train_on_text, validate_on_text
from convnet.errors import ConvnetError, concerning
from convnet.files import DamagedFile
from convnet.initialization import initialize
from convnet.network import Network
from convnet.notices import warn
from convnet.options import Options
from convnet.parallel.ranks import ranks_of
from convnet.parameters import Parameter
from convnet.stopping import Stopped, StopSignals
from convnet.training.loop import Start, TrainingLoop
from convnet.training.plateau import PlateauRule
from convnet.training.polyak import PolyakRing
from convnet.training.progress import Progress
from convnet.training.trainer import Origins, Trainer
from cudamat.runtime.devices import get_device


def run(arguments: Namespace) -> int:
    console, ranks = summary.open_console(), ranks_of(arguments)
    with StopSignals() as signals, contextlib.ExitStack() as cleanup:
        try:
            with ranks.stopping_on(signals), ranks.together():
                written = read_model(arguments)
                home = runs.find_from_home(written, arguments.model)
                origins = _apply_arguments(written, arguments)
                start = _start(written, origins, arguments, console)
                cleanup.callback(start.trainer.close)
        except Stopped:
            console.print("Stopped before the first step.")
        else:
            if _train(start, written, arguments.model, home, console, signals):
                return 0
        return signals.status


def _start(written: Config, origins: Origins, arguments: Namespace, console: Console) -> Start:
    """With --resume, a damaged checkpoint gives way to the one that its run started from."""
    source = _starting_checkpoint(written, arguments, console)
    while True:
        try:
            with ranks_of(arguments).together():
                return _start_from(source, written, origins, arguments)
        except DamagedFile as error:
            if not (source and arguments.resume):
                raise
            source = _checkpoint_before(source, written, error)


def _start_from(source: Path | None, written: Config, origins: Origins, arguments: Namespace) -> Start:
    position = checkpoint.position_in(source) if source else checkpoint.Position()
    device, options = get_device(arguments.device), Options.from_flags(arguments)
    if text_streams(written.train_dataset) and (first_values := source or written.pretrained_model):
        keep_alphabet(written, runs.model_beside(Path(first_values)))
    ranks = ranks_of(arguments)
    ranks.insist_on((source and source.name, position.iteration), "the checkpoint to go on from")
    ranks.insist_on(written.SerializeToString(deterministic=True), "the model or its data configs")
    trainer = Trainer(written, device, origins, options, position.chunking, ranks)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(trainer.close)
        with concerning(arguments.model):
            plateau, polyak = PlateauRule(trainer.network), PolyakRing(trainer.model, trainer.store)
            if not source:
                initialize(trainer.store, trainer.model)
        if source:
            _check_classes(trainer.network, source)
            checkpoint.load(source, trainer.store)
            polyak.load(source)
        if ranks.count > 1:  # unlike machines may round their first values differently
            trainer.store.restore(ranks.from_first(trainer.store.snapshot))
        on_failure.pop_all()
    return Start(trainer, plateau, polyak, position, source)


def _check_classes(network: Network, source: Path) -> None:
    trained = runs.model_beside(source)
    if trained and (changed := [own for own in runs.other_classes(network, trained) if own.config.class_name]):
        raise ConvnetError(
            f"{source} was trained with other classes in {changed[0].label}; to learn these, start afresh, under "
            "another name or checkpoint_dir."
        )


def _train(start: Start, written: Config, model_path: Path, home: Path, console: Console, signals: StopSignals) -> bool:
    """Returns whether it reached the end."""
    trainer, model, source, step = start.trainer, start.trainer.model, start.source, start.position.iteration
    ranks, batch_size = trainer.ranks, trainer.feed.combined_batch_size
    _warn_if_the_batch_changes(start.position.batch_size, batch_size, ranks.count)
    if step >= model.max_iter + start.position.owes_validation:
        console.print(f"{source} is at step {step} already; to go on, raise --max-iter.")
        return True
    with concerning(model_path):
        files = ranks.from_first(lambda: runs.RunFiles(trainer.network, Path(model.checkpoint_dir), home))

    warn_of_idle_settings(written)
    if source and (trained := runs.model_beside(source)):
        _warn_if_a_cosine_moves(model, trainer.network.parameters, trained.max_iter)
    if not any(rule.rate or rule.minimum_rate for rule in trainer.store.rules.values()):
        warn("every learning rate is 0, so nothing will change; set epsilon in default_weight_optimizer.")
    console.print(summary.layer_table(trainer.network))
    with Progress(console, trainer.tallies, batch_size, step, model.max_iter) as progress:
        progress.say(summary.device_line(trainer.device, trainer.precision))
        if job := ranks.describe():
            progress.say(f"{job} A step takes {ranks.count} x {trainer.feed.batch_size} = {batch_size} cases.")
        if trainer.has_photos:
            progress.say(f"Training on {trainer.feed.rows:,} photos, in batches of {batch_size}.")
        if source:
            progress.say(f"Resuming from step {step} of {source}.")
        loop = TrainingLoop(start, files, progress, signals)
        loop.run()
        progress.say(
            f"Saved step {loop.position.iteration} in {files.checkpoint}; {files.model.name} beside it loads it."
        )
        if start.polyak.is_on:
            progress.say(f"For the averaged weights, give --weights {files.average}.")
        if not loop.is_finished:
            progress.say("Stopped early. To go on, run the same command with --resume.")
    return loop.is_finished


def _apply_arguments(model: Config, arguments: Namespace) -> Origins:
    """Puts into the model what the command line says."""
    paths = {"train_dataset": arguments.train, "valid_dataset": arguments.valid}
    origins = [str(arguments.model)]
    for field, path in paths.items():
        origins.append(str(path or f"{arguments.model}: {field}"))
        if path and names_text(model, path):
            if field == "train_dataset":
                train_on_text(model, path, has_validation=bool(arguments.valid))
            else:
                validate_on_text(model, path)
            continue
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
    return Origins(*origins)


def _warn_if_the_batch_changes(before: int, now: int, ranks: int) -> None:
    if before not in (0, now):
        remedy = f"; --batch-size {before // ranks} keeps them" * (before % ranks == 0)
        warn(f"a step took {before} cases and now takes {now}, so epochs and the place in the data change{remedy}.")


def _warn_if_a_cosine_moves(model: Config, parameters: Iterable[Parameter], end: int) -> None:
    optimizers = (merged_optimizer(model, p.owner, p.role) for p in parameters if p.learns)
    follows_the_end = any(
        enum_name(o, "epsilon_decay") == "COSINE" and o.epsilon_decay_timescale <= 0 for o in optimizers
    )
    if follows_the_end and end != model.max_iter:
        warn(f"the COSINE was to end at step {end}, and now ends at step {model.max_iter}, so the rate jumps.")


def _starting_checkpoint(model: Config, arguments: Namespace, console: Console) -> Path | None:
    folder = Path(model.checkpoint_dir)
    if not arguments.resume:
        if not model.timestamp and (earlier := runs.saved_runs(model, folder)):
            console.print(f"Starting afresh; --resume would go on from {max(earlier.values())}.", soft_wrap=True)
        return runs.own_checkpoint(model, arguments.model)
    saved = (runs.saved_runs(model, arguments.model.parent) if model.timestamp else {}) | runs.saved_runs(model, folder)
    if not saved:
        if not model.timestamp:
            console.print(f"'{folder}' has no checkpoint of '{model.name}' to resume: starting afresh.", soft_wrap=True)
            if elsewhere := runs.folder_of_runs(model, arguments.model):
                warn(f"'{elsewhere}' has one; to go on from that, run this in '{arguments.model.parent}'.")
        return runs.own_checkpoint(model, arguments.model)
    return _follow(model, *max(saved.items()))


def _checkpoint_before(damaged: Path, model: Config, error: DamagedFile) -> Path:
    """Another run of the same name is no stand-in, so only the timestamps of this one count."""
    saved = runs.saved_runs(model, damaged.parent)
    earlier = [stamp for stamp in model.timestamp if stamp in saved and saved[stamp] < damaged]
    if not earlier:
        remedy = "go on from an older run" if min(saved.values(), default=damaged) < damaged else "start afresh"
        raise ConvnetError(f"{error} Its run has no earlier checkpoint; to {remedy}, move this one away.") from None
    warn(f"{error} Going back to the checkpoint before it.")
    return _follow(model, earlier[-1], saved[earlier[-1]])


def _follow(model: Config, stamp: str, path: Path) -> Path:
    """Gives the model the timestamps of that checkpoint's run. Those before the last say which logs belong together."""
    trained = runs.model_beside(path)
    model.timestamp[:] = trained.timestamp if trained else [stamp]
    return path
