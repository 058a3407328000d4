"""`convnet train`."""

import contextlib
from argparse import Namespace
from pathlib import Path

from rich.console import Console

from convnet.commands.common import read_model, warn_of_idle_settings
from convnet.compiler.optimizers import check_learning_rates
from convnet.compiler.options import Options
from convnet.data.images.config import names_photos, photo_dataset, photo_streams
from convnet.data.text.config import keep_alphabet, names_text, text_streams, train_on_text, validate_on_text
from convnet.files import DamagedFile
from convnet.formats import checkpoint
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.idle import check_schedules
from convnet.formats.pbtxt.reader import home_of, read_config
from convnet.formats.pbtxt.schema import Config
from convnet.formats.runs import files as runs
from convnet.formats.runs.saved import SavedRun, source_of
from convnet.inference.input_preprocessing import inherit_from_pretrained
from convnet.parallel.ranks import ranks_of
from convnet.reports import summary
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.support.stopping import Stopped, StopSignals
from convnet.training import resuming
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
                home = _move_home(written, arguments.model)
                start = _start(written, arguments, console)
                cleanup.callback(start.trainer.close)
        except Stopped:
            console.print("Stopped before the first step.")
        else:
            if _train(start, written, arguments.model, home, console, signals):
                return 0
        return signals.status


def _move_home(model: Config, path: Path) -> Path:
    """Sends the next run of a run's saved model beside that model. Returns the folder that its paths start from."""
    if not (home := home_of(model, path)):
        return Path.cwd()
    model.checkpoint_dir = str(path.parent)
    return home


def _start(written: Config, arguments: Namespace, console: Console) -> Start:
    """With --resume, a damaged checkpoint gives way to the one that its run started from."""
    is_bare = arguments.train and names_photos(arguments.train) and not photo_streams(written.train_dataset)
    origins = _apply_arguments(written, arguments)
    source = resuming.starting_run(written, arguments, console)
    if is_bare and source and source.model:
        resuming.keep_augmentation(written, source.model)
    while True:
        try:
            with ranks_of(arguments).together():
                return _start_from(source, written, origins, arguments)
        except DamagedFile as error:
            if not (source and arguments.resume):
                raise
            source = resuming.run_before(source.checkpoint, written, error)


def _start_from(source: SavedRun | None, written: Config, origins: Origins, arguments: Namespace) -> Start:
    position = checkpoint.position_in(source.checkpoint) if source else checkpoint.Position()
    device, options = get_device(arguments.device), Options.from_flags(arguments)
    if source:
        source.bind(written, arguments.model, is_whole=True)
    elif text_streams(written.train_dataset) and written.pretrained_model:
        keep_alphabet(written, SavedRun(Path(written.pretrained_model)).model)
    else:
        inherit_from_pretrained(written)
    ranks = ranks_of(arguments)
    ranks.insist_on((source and source.checkpoint.name, position.iteration), "the checkpoint to resume")
    ranks.insist_on(written.SerializeToString(deterministic=True), "the model or its data configs")
    trainer = Trainer(written, device, origins, options, position.chunking, ranks)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(trainer.close)
        with concerning(arguments.model):
            check_learning_rates(trainer.model, trainer.network.parameters)
            check_schedules(written)
            plateau, polyak = PlateauRule(trainer.network), PolyakRing(trainer.model, trainer.store)
            if not source:
                initialize(trainer.store, trainer.model)
        record = trainer.record()
        if source:
            resuming.check_data(source, written, record, arguments)
            checkpoint.load(source.checkpoint, trainer.store)
            polyak.load(source.checkpoint)
        if ranks.count > 1:  # unlike machines may round their first values differently
            trainer.store.restore(ranks.from_first(trainer.store.snapshot))
        on_failure.pop_all()
    return Start(trainer, plateau, polyak, position, record, source)


def _train(start: Start, written: Config, model_path: Path, home: Path, console: Console, signals: StopSignals) -> bool:
    """Returns whether it reached the end."""
    trainer, model, source, step = start.trainer, start.trainer.model, start.source, start.position.iteration
    ranks, batch_size = trainer.ranks, trainer.feed.combined_batch_size
    resuming.warn_if_the_batch_changes(start.position.batch_size, batch_size, ranks.count)
    if step >= model.max_iter + start.position.owes_validation:
        console.print(f"{source and source.checkpoint} is at step {step} already; to continue, raise --max-iter.")
        return True
    with concerning(model_path):
        files = ranks.from_first(lambda: runs.RunFiles(trainer.network, home, source_of(written, model_path)))

    warn_of_idle_settings(written)
    if source and source.model:
        resuming.warn_if_a_schedule_moves(model, trainer.network.parameters, source.model.max_iter)
    console.print(summary.layer_table(trainer.network))
    with Progress(console, trainer.tallies, batch_size, step, model.max_iter) as progress:
        progress.say(summary.device_line(trainer.device, trainer.precision))
        if job := ranks.describe():
            progress.say(f"{job} A step takes {ranks.count} x {trainer.feed.batch_size} = {batch_size} cases.")
        if trainer.has_photos:
            progress.say(f"Training on {trainer.feed.rows:,} photos, in batches of {batch_size}.")
        for sentence in trainer.preparation:
            progress.say(sentence)
        if source:
            progress.say(f"Resuming from step {step} of {source.checkpoint}.")
        loop = TrainingLoop(start, files, progress, signals)
        loop.run()
        progress.say(
            f"Saved step {loop.position.iteration} in {files.checkpoint}; {files.model.name} beside it loads it."
        )
        if start.polyak.is_on:
            progress.say(f"For the averaged weights, give --weights {files.average}.")
        if loop.best.step not in (None, loop.position.iteration):
            progress.say(f"Step {loop.best.step} validated best; for its weights, give --weights {files.best}.")
        if not loop.is_finished:
            progress.say("Stopped early. To continue, run the same command with --resume.")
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
    _apply_image_flags(model, arguments)
    if arguments.max_iter:
        model.max_iter = arguments.max_iter
        model.ClearField("max_epochs")
    if model.max_iter < 1 and model.max_epochs <= 0:
        raise ConvnetError(
            f"{arguments.model}: how long to train? Set max_epochs or max_iter (in batches), or give --max-iter."
        )
    return Origins(*origins)


def _apply_image_flags(model: Config, arguments: Namespace) -> None:
    streams = photo_streams(model.train_dataset) + photo_streams(model.valid_dataset)
    for field in ("image_column", "label_column", "skip_bad"):
        if not (value := getattr(arguments, field)):
            continue
        if not streams and field == "skip_bad":
            warn("--skip-bad has no effect without photos.")
        elif not streams:
            raise ConvnetError(f"--{field.replace('_', '-')} is for a table of images; set {field} in the data config.")
        for stream in streams:
            setattr(stream, field, value)
    if arguments.bit_depth:
        hidden = {edge.dest for edge in model.edge}
        for layer in (layer for layer in model.layer if layer.name not in hidden):
            layer.preprocessing.bit_depth = arguments.bit_depth
