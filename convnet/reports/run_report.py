"""Writes the HTML page of a saved run. `convnet report` calls it."""

from pathlib import Path

from convnet.formats import checkpoint
from convnet.formats.pbtxt.network import Network
from convnet.formats.pbtxt.precision import precision_on
from convnet.formats.pbtxt.reader import input_paths
from convnet.formats.runs import files as runs
from convnet.formats.runs.saved import SavedRun
from convnet.formats.runs.weight_choice import best_of
from convnet.ir.stores import FixedStore
from convnet.ir.weights import Weights
from convnet.reports.document import page_guard
from convnet.reports.filters import filters_section
from convnet.reports.page import FILTERS, Page
from convnet.reports.run_lookup import find_run
from convnet.support.errors import ConvnetError
from convnet.support.notices import log_progress, warn
from cudamat.runtime.devices import get_device

SURVEY_SECONDS = 15


def write_report(run: Path, output: Path | None = None, overwrite: bool = False, device: str | None = None) -> Path:
    """Writes the page of `run`, which is a run's folder or one of its files. Returns the page's path."""
    found = find_run(run.expanduser())
    output = output.expanduser() if output else Path(f"{found.prefix}.html")
    network, source, weights, position = found.network, found.newest_checkpoint(), None, checkpoint.Position()
    inputs = [f"{prefix}{suffix}" for prefix in (found.prefix, *found.prefixes) for suffix in runs.RUN_SUFFIXES]
    inputs += input_paths(network.model) if network else []
    named = None if run.suffix == ".html" else run  # A run may be named by its page.
    guard = page_guard("report", output, overwrite, [named, *inputs])
    problem = found.problem or "There is no checkpoint yet."
    if network and source:
        source = best_of(SavedRun(source)).checkpoint if network.model.load_best else source
        try:
            position = checkpoint.load(source, loaded := Weights(network.parameters))
            weights = loaded
        except ConvnetError as error:
            problem = str(error)
    if weights is None:
        warn(f"the page has no filters or mistakes: {problem}")
    page = Page(found.name, network, found.prefixes, problem)
    if network and source and weights is not None:
        _put_results(page, network, weights, device)
    facts = {"Weights": f"{source}, at step {position.iteration:,}"} if weights is not None else {}
    page.write(guard, position.iteration, facts, batch_size=position.batch_size)
    log_progress(f"Wrote the report of {found.prefix} to {output}.")
    return output


def _put_results(page: Page, network: Network, weights: Weights, device_name: str | None) -> None:
    device = get_device(device_name)

    def store() -> FixedStore:
        return FixedStore(device, network.parameters, lambda p: weights[p.name], precision_on(device, network.model))

    page.put(FILTERS, filters_section(network, lambda parameter: weights[parameter.name]))
    page.put_samples(network, store, SURVEY_SECONDS)
