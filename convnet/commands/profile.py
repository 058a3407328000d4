"""`convnet profile`."""

import json
import math
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Column, Table

from convnet.commands.common import read_model
from convnet.compiler.options import Options
from convnet.data.images.config import names_photos
from convnet.data.synthetic import random_dataset
from convnet.data.text.config import names_text, train_on_text
from convnet.formats.initialization import initialize
from convnet.formats.pbtxt import schema
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.reader import read_config
from convnet.formats.pbtxt.schema import Config, enum_name
from convnet.reports import summary
from convnet.support.errors import ConvnetError, concerning
from convnet.support.notices import warn
from convnet.support.terminal import say
from convnet.training import profiling
from convnet.training.profiling import Cost, Profile
from convnet.training.trainer import Origins, Trainer
from cudamat.runtime.devices import get_device

USUAL_BATCH_SIZE = 128
FIGURES = ("Time (us)", "Share", "Floor (us)", "Floor/time", "TFLOP/s", "GB/s")


def run(arguments: Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        trainer = _start(arguments, Path(folder))
        profile = profiling.profile(trainer)
    if not all(math.isfinite(tally.mean().loss) for tally in trainer.tallies):
        warn("the loss is not finite, which may change the times; normalise the data, or lower init_wt.")
    if arguments.json:
        say(json.dumps(_as_json(trainer, profile)))
    else:
        _show(trainer, profile)
    return 0


def _start(arguments: Namespace, folder: Path) -> Trainer:
    """A trainer that repeats one batch, and learns nothing."""
    model, device = read_model(arguments), get_device(arguments.device)
    dataset, is_text = model.train_dataset, arguments.train and names_text(model, arguments.train)
    is_config = arguments.train and not is_text
    if is_text:
        train_on_text(model, arguments.train, has_validation=True)
    elif is_config and names_photos(arguments.train):
        raise ConvnetError(f"'{arguments.train}' holds photos, whose decoding is not timed; leave it out.")
    elif is_config:
        dataset = read_config(arguments.train, schema.DatasetConfig)
    own_size = dataset.batch_size if is_config or dataset.HasField("batch_size") else USUAL_BATCH_SIZE
    batch_size = arguments.batch_size or own_size
    if not arguments.train:
        with concerning(arguments.model):
            dataset = random_dataset(Network(model), batch_size, int(batch_size > 0), folder)
    model.train_dataset.CopyFrom(dataset)
    model.train_dataset.batch_size = model.train_dataset.max_dataset_size = batch_size
    _drop_the_run(model)
    origins = Origins(str(arguments.model), str(arguments.train or f"{arguments.model}: train_dataset"))
    options = Options.from_flags(arguments)
    trainer = Trainer(model, device, origins, options)
    with concerning(arguments.model):
        initialize(trainer.store, model)
    trainer.store.optimizer.scale_rates(0)
    return trainer


def _drop_the_run(model: Config) -> None:
    for _, message, field, _ in list(schema.set_fields(model)):
        if field.name in ("valid_dataset", "max_epochs", "minimum_epsilon"):
            message.ClearField(field.name)
    model.max_iter = 2**31 - 1  # a schedule may need an end


def _as_json(trainer: Trainer, profile: Profile) -> dict[str, object]:
    def figures(cost: Cost) -> dict[str, object]:
        times = {"us": round(1e6 * cost.seconds, 3), "floor_us": round(1e6 * cost.floor, 3)}
        speeds = rates(cost.flops / cost.seconds, cost.bytes / cost.seconds)
        return {"kernel": cost.kernel, "engine": cost.engine, **times, **speeds}

    def rates(flops: float, moved: float) -> dict[str, float]:
        return {"tflops": round(flops / 1e12, 4), "gbps": round(moved / 1e9, 2)}

    return {
        "model": trainer.model.name,
        "device": str(trainer.device),
        "precision": str(trainer.precision),
        "engine": enum_name(trainer.model, "engine").lower(),
        "batch_size": trainer.feed.batch_size,
        "step_us": round(1e6 * profile.step_seconds, 3),
        "ceilings": rates(*profile.ceilings),
        "launches": [{"layer": c.layer, **figures(c), "flops": c.flops, "bytes": c.bytes} for c in profile.costs],
        "kernels": [figures(cost) | {"launches": cost.launches} for cost in profile.by_kernel()],
    }


def _show(trainer: Trainer, profile: Profile) -> None:
    console, whole, ceilings = summary.open_console(), profiling.total(profile.costs), profile.ceilings
    launches = [(str(place), cost.layer, cost.kernel) for place, cost in enumerate(profile.costs)]
    console.print(_table(("#", "Layer", "Kernel"), launches, profile.costs, whole))
    kernels = profile.by_kernel()
    console.print(
        "", _table(("Kernel", "Launches"), [(c.kernel, str(c.launches)) for c in kernels], kernels, whole), ""
    )
    for line in (
        summary.device_line(trainer.device, trainer.precision),
        _engine_line(trainer, profile),
        f"Its measured ceilings are {ceilings.flops / 1e12:.3g} TFLOP/s and {ceilings.bytes / 1e9:,.0f} GB/s.",
        f"A step of {trainer.feed.batch_size} cases takes {1e3 * profile.step_seconds:,.3f} ms. Its {whole.launches} "
        f"launches take {1e3 * whole.seconds:,.3f} ms one by one, and their floors {1e3 * whole.floor:,.3f} ms.",
    ):
        console.print(line, soft_wrap=True)


def _engine_line(trainer: Trainer, profile: Profile) -> str:
    count = sum(cost.engine == "cudnn" for cost in profile.costs)
    engine = enum_name(trainer.model, "engine").lower()
    return f"The model's engine is {engine}, and cuDNN runs {count or 'none'} of the launches."


def _table(titles: Sequence[str], names: Sequence[Sequence[str]], costs: Sequence[Cost], whole: Cost) -> Table:
    def cells(cost: Cost) -> list[str]:
        return [
            f"{1e6 * cost.seconds:,.1f}",
            f"{cost.seconds / whole.seconds:.1%}",
            f"{1e6 * cost.floor:,.1f}",
            f"{cost.floor / cost.seconds:.0%}",
            f"{cost.flops / cost.seconds / 1e12:.3g}" if cost.flops else "",
            f"{cost.bytes / cost.seconds / 1e9:,.1f}",
        ]

    table = Table(
        *(Column(title, overflow="fold") for title in titles),
        *(Column(title, footer, justify="right") for title, footer in zip(FIGURES, cells(whole), strict=True)),
        box=box.SIMPLE,
        show_edge=False,
        show_footer=True,
    )
    for name, cost in zip(names, costs, strict=True):
        table.add_row(*name, *cells(cost))
    return table
