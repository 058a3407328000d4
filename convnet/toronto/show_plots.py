"""Plots the curves of all the runs in a folder on one page, for `show_plots`."""

from pathlib import Path

from convnet.formats.runs.files import RUN_SUFFIXES
from convnet.reports.chart import Line, chart
from convnet.reports.curves import curves_of
from convnet.reports.document import page_guard, write_page
from convnet.reports.logs import read_logs
from convnet.reports.markup import Markup, note, tag
from convnet.reports.page import section
from convnet.reports.run_lookup import Run, prefixes_in
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress


def write_plots(folder: Path, output: Path | None = None, overwrite: bool = False) -> None:
    output = output or folder / "plots.html"
    if not folder.is_dir():
        raise ConvnetError(f"there is no folder '{folder}'; name the model's checkpoint_dir.")
    runs = [Run(prefix) for prefix in reversed(prefixes_in(folder))]
    inputs = [f"{run.prefix}{suffix}" for run in runs for suffix in RUN_SUFFIXES]
    guard = page_guard("show_plots", output, overwrite, inputs)
    continued = {prefix for run in runs for prefix in run.prefixes[:-1]}
    sections = [*filter(None, (_plots(run) for run in runs if run.prefix not in continued))]
    if not sections:
        raise ConvnetError(f"'{folder}' has no _train.log or _valid.log with results; name a model's checkpoint_dir.")
    write_page(guard, f"The runs in {folder.resolve().name}", sections)
    runs_shown = f"{len(sections)} run{'s' * (len(sections) > 1)}"
    log_progress(f"Wrote the plots of {runs_shown} to {output}; open it in a browser.")


def _plots(found: Run) -> Markup | None:
    logs = read_logs(found.prefixes, len(found.network.outputs) if found.network else None)
    if not len(logs.train) and not len(logs.valid):
        return None
    charts = []
    for output, metric, is_accuracy, *lines in curves_of(found.network, logs):
        if is_accuracy:
            metric, lines = f"1 - {metric}", [Line(name, steps, 1 - values) for name, steps, values in lines]
        charts.append(chart(f"{output}: {metric}", lines, is_accuracy))
    remarks = [f"The metrics are as logged, since their kind is unknown: {found.problem}"] * bool(found.problem)
    return section(found.prefix.name, [tag("div", charts, class_="charts"), map(note, remarks + logs.problems)])
