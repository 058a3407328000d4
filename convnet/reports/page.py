"""Puts a run's page together."""

import datetime
from collections.abc import Callable
from pathlib import Path

from convnet.formats.pbtxt.network import Network
from convnet.ir.parameters import ParameterStore
from convnet.reports.curves import curves_section
from convnet.reports.document import write_page
from convnet.reports.drawing import network_section
from convnet.reports.error_analysis import shown_layers, survey
from convnet.reports.facts import facts_section
from convnet.reports.logs import read_logs
from convnet.reports.markup import Content, Markup, note, tag
from convnet.reports.samples import activations_section, mistakes_section
from convnet.support.errors import ConvnetError
from convnet.support.overwrite_guard import OverwriteGuard
from cudamat.runtime.errors import CUDAMatException

PROBLEMS = (ConvnetError, CUDAMatException, MemoryError)  # that cost the page only a section
FILTERS, MISTAKES, ACTIVATIONS = "Filters", "Worst mistakes", "Activations"


class Page:
    """`prefixes` are those of the run's logs. Without a `network`, only what the logs hold can be shown."""

    def __init__(self, name: str, network: Network | None, prefixes: list[Path], problem: str = "") -> None:
        self._name, self._network, self._prefixes = name, network, prefixes
        self._sections = {"Curves": section("Curves", "")}
        for title in (FILTERS, MISTAKES):
            self.put(title, note(problem))
        if network and shown_layers(network):
            self.put(ACTIVATIONS, note(problem))
        self.put("Network", network_section(network) if network else note(problem))

    def put(self, title: str, content: Content) -> None:
        """It stays until it is put again."""
        self._sections[title] = section(title, content)

    def put_cases(self, network: Network, store: Callable[[], ParameterStore], seconds: float, when: str = "") -> None:
        """The mistakes, and any activations; or why they cannot be had."""
        makers = {MISTAKES: mistakes_section} | ({ACTIVATIONS: activations_section} if shown_layers(network) else {})
        try:
            found = survey(network, store(), seconds)
        except PROBLEMS as error:
            for title in makers:
                self.put(title, note(str(error) or "There was too little memory."))
            return
        for title, make in makers.items():
            self.put(title, [make(network, found), note(when) if when else ""])

    def write(
        self, guard: OverwriteGuard, step: int, facts: dict[str, str], reloads: bool = False, batch_size: int = 0
    ) -> None:
        """With the logs as they are now. They may have come further than `step`. `batch_size` is all ranks'."""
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
