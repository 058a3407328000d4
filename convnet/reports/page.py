"""Assembles a run's page from its sections."""

import datetime
from collections.abc import Callable
from pathlib import Path

from convnet.formats.pbtxt.network import Network
from convnet.ir.stores import ParameterStore
from convnet.reports.curves import curves_section
from convnet.reports.document import write_page
from convnet.reports.drawing import network_section
from convnet.reports.error_analysis import analyze_errors, shown_layers
from convnet.reports.evaluation import evaluation_section
from convnet.reports.facts import facts_section
from convnet.reports.logs import read_logs
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.samples import activations_section, mistakes_section
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard
from cudamat.runtime.errors import CUDAMatException

SECTION_ERRORS = (ConvnetError, CUDAMatException, MemoryError)  # These fail one section, and not the whole page.
EVALUATION, FILTERS, MISTAKES, ACTIVATIONS = "Evaluation", "Filters", "Worst mistakes", "Activations"


class Page:
    """Holds a page's sections. `prefixes` locate the run's logs, which are all that is shown without a `network`."""

    def __init__(self, name: str, network: Network | None, prefixes: list[Path], problem: str = "") -> None:
        self._name, self._network, self._prefixes = name, network, prefixes
        self._sections = {"Curves": section("Curves", "")}
        for title in (EVALUATION, FILTERS, MISTAKES):
            self.put(title, note(problem))
        if network and shown_layers(network):
            self.put(ACTIVATIONS, note(problem))
        self.put("Network", network_section(network) if network else note(problem))

    def put(self, title: str, content: Content) -> None:
        """Sets a section's content, which stays until it is set again."""
        self._sections[title] = section(title, content)

    def put_samples(
        self, network: Network, store: Callable[[], ParameterStore], seconds: float, when: str = ""
    ) -> None:
        """Sets the sections on metrics, mistakes and activations, or explains in them why they are missing."""
        builders = {EVALUATION: evaluation_section, MISTAKES: mistakes_section}
        builders |= {ACTIVATIONS: activations_section} if shown_layers(network) else {}
        try:
            analysis = analyze_errors(network, store(), seconds)
        except SECTION_ERRORS as error:
            for title in builders:
                self.put(title, note(str(error) or "There was too little memory."))
            return
        for title, build in builders.items():
            self.put(title, [build(network, analysis), note(when) if when else ""])

    def write(
        self, guard: OverwriteGuard, step: int, facts: dict[str, str], reloads: bool = False, batch_size: int = 0
    ) -> None:
        """Writes the page with the current logs, which may be ahead of `step`. `batch_size` is the global one."""
        network = self._network
        logs = read_logs(self._prefixes, len(network.outputs) if network else None)
        self.put("Curves", curves_section(network, logs))
        if len(self._prefixes) > 1:
            facts = facts | {"Continues": ", ".join(prefix.name for prefix in self._prefixes[:-1])}
        written = f"{self._prefixes[-1].name}, as of {datetime.datetime.now():%Y-%m-%d %H:%M:%S}."
        content = [
            note(written + " This page follows the training." * reloads),
            tag("section", facts_section(network, logs, max(step, logs.last_step), batch_size, facts)),
            self._sections.values(),
        ]
        write_page(guard, self._name, content, reloads)


def section(title: str, content: Content) -> Markup:
    return tag("section", tag("h2", title), content)
