"""Which checkpoint `convnet train` goes on from, and what has changed since it was saved."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path

from rich.console import Console

from convnet import runs
from convnet.config.defaults import merged_optimizer
from convnet.config.schema import Config, enum_name
from convnet.errors import ConvnetError
from convnet.files import DamagedFile
from convnet.network import Network
from convnet.notices import warn
from convnet.parameters import Parameter


def starting_checkpoint(model: Config, arguments: Namespace, console: Console) -> Path | None:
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


def checkpoint_before(damaged: Path, model: Config, error: DamagedFile) -> Path:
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


def check_classes(network: Network, source: Path) -> None:
    trained = runs.model_beside(source)
    if trained and (changed := [own for own in runs.other_classes(network, trained) if own.config.class_name]):
        raise ConvnetError(
            f"{source} was trained with other classes in {changed[0].label}; to learn these, start afresh, under "
            "another name or checkpoint_dir."
        )


def warn_if_the_batch_changes(before: int, now: int, ranks: int) -> None:
    if before not in (0, now):
        remedy = f"; --batch-size {before // ranks} keeps them" * (before % ranks == 0)
        warn(f"a step took {before} cases and now takes {now}, so epochs and the place in the data change{remedy}.")


def warn_if_a_cosine_moves(model: Config, parameters: Iterable[Parameter], end: int) -> None:
    optimizers = (merged_optimizer(model, p.owner, p.role) for p in parameters if p.learns)
    follows_the_end = any(
        enum_name(o, "epsilon_decay") == "COSINE" and o.epsilon_decay_timescale <= 0 for o in optimizers
    )
    if follows_the_end and end != model.max_iter:
        warn(f"the COSINE was to end at step {end}, and now ends at step {model.max_iter}, so the rate jumps.")
