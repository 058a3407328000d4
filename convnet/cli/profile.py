"""Implements `convnet profile`."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Column, Table

from convnet.cli.commands import arguments_for
from convnet.cli.train import training_settings
from convnet.compiler.describing import describe_device
from convnet.formats.pbtxt.schema import enum_name
from convnet.inference.opening import ModelSource, is_foreign
from convnet.support.console import open_console
from convnet.support.errors import ConvnetError
from convnet.support.terminal import say
from convnet.training import profiling
from convnet.training.profiling import Cost, Profile

FIGURES = ("Time (us)", "Share", "Floor (us)", "Floor/time", "TFLOP/s", "GB/s")


def run(arguments: Namespace) -> None:
    if arguments.inference or _has_own_weights(arguments.model):
        profile = _of_inference(arguments)
    else:
        flags = vars(arguments) | {"model": Path(arguments.model)}
        profile = profiling.profile_model(training_settings(arguments_for("train", **flags)))
    engine = enum_name(profile.model, "engine").lower()
    if arguments.json:
        say(json.dumps(_as_json(profile, engine)))
    else:
        _show(profile, engine)


def _has_own_weights(model: str) -> bool:
    return is_foreign(model) or Path(model).is_dir()


def _of_inference(arguments: Namespace) -> Profile:
    if arguments.train or arguments.no_fuse:
        raise ConvnetError("inference is profiled on random images, with fusion; leave out TRAIN and --no-fuse.")
    options = {"precision": arguments.precision, "engine": arguments.engine}
    source = ModelSource(arguments.model, random_weights=not _has_own_weights(arguments.model), **options)
    return profiling.profile_inference(source, arguments.device, arguments.batch_size)


def _as_json(profile: Profile, engine: str) -> dict[str, object]:
    def figures(cost: Cost) -> dict[str, object]:
        times = {"us": round(1e6 * cost.seconds, 3), "floor_us": round(1e6 * cost.floor, 3)}
        speeds = throughput(cost.flops / cost.seconds, cost.bytes / cost.seconds)
        return {"kernel": cost.kernel, "engine": cost.engine, **times, **speeds}

    def throughput(flops: float, bandwidth: float) -> dict[str, float]:
        return {"tflops": round(flops / 1e12, 4), "gbps": round(bandwidth / 1e9, 2)}

    return {
        "model": profile.model.name,
        "device": str(profile.device),
        "precision": str(profile.precision),
        "engine": engine,
        "batch_size": profile.batch_size,
        "step_us": round(1e6 * profile.step_seconds, 3),
        "ceilings": throughput(*profile.ceilings),
        "launches": [{"layer": c.layer, **figures(c), "flops": c.flops, "bytes": c.bytes} for c in profile.costs],
        "kernels": [figures(cost) | {"launches": cost.launches} for cost in profile.by_kernel()],
    }


def _show(profile: Profile, engine: str) -> None:
    console, total, ceilings = open_console(), profiling.total(profile.costs), profile.ceilings
    launches = [(str(index), cost.layer, cost.kernel) for index, cost in enumerate(profile.costs)]
    console.print(_table(("#", "Layer", "Kernel"), launches, profile.costs, total))
    kernels = profile.by_kernel()
    console.print(
        "", _table(("Kernel", "Launches"), [(c.kernel, str(c.launches)) for c in kernels], kernels, total), ""
    )
    on_cudnn = sum(cost.engine == "cudnn" for cost in profile.costs)
    say(
        describe_device(profile.device, profile.precision),
        f"The model's engine is {engine}, and cuDNN runs {on_cudnn or 'none'} of the launches.",
        f"Its measured ceilings are {ceilings.flops / 1e12:.3g} TFLOP/s and {ceilings.bytes / 1e9:,.0f} GB/s.",
        f"A step of {profile.batch_size} samples takes {1e3 * profile.step_seconds:,.3f} ms. Its {total.launches} "
        f"launches take {1e3 * total.seconds:,.3f} ms one by one, and their floors {1e3 * total.floor:,.3f} ms.",
    )


def _table(titles: Sequence[str], names: Sequence[Sequence[str]], costs: Sequence[Cost], total: Cost) -> Table:
    def cells(cost: Cost) -> list[str]:
        return [
            f"{1e6 * cost.seconds:,.1f}",
            f"{cost.seconds / total.seconds:.1%}",
            f"{1e6 * cost.floor:,.1f}",
            f"{cost.floor / cost.seconds:.0%}",
            f"{cost.flops / cost.seconds / 1e12:.3g}" if cost.flops else "",
            f"{cost.bytes / cost.seconds / 1e9:,.1f}",
        ]

    table = Table(
        *(Column(title, overflow="fold") for title in titles),
        *(Column(title, footer, justify="right") for title, footer in zip(FIGURES, cells(total), strict=True)),
        box=box.SIMPLE,
        show_edge=False,
        show_footer=True,
    )
    for name, cost in zip(names, costs, strict=True):
        table.add_row(*name, *cells(cost))
    return table
