"""Keeps a run's HTML page up to date while it trains."""

import functools
import time
from pathlib import Path

from convnet.formats.runs.files import RunFiles
from convnet.reports.document import page_guard
from convnet.reports.filters import filters_section
from convnet.reports.page import FILTERS, Page
from convnet.reports.run_lookup import Run
from convnet.support.notices import warn
from convnet.training.trainer import Trainer

PAGE_FRACTION, SURVEY_FRACTION = 0.015, 0.015  # of the training time
MIN_PAUSE = 1  # seconds between pages
MIN_SURVEY, MAX_SURVEY = 0.5, 5  # seconds


class LiveReport:
    """Rewrites the page within a time budget. The first page and the last are always written."""

    def __init__(self, trainer: Trainer, files: RunFiles) -> None:
        self._prefix = files.model.with_suffix("")
        self.path = Path(f"{self._prefix}.html")
        self._trainer, self._has_warned = trainer, False
        self._next_page = time.monotonic()
        self._surveys_covered = self._next_page  # when the budget will have covered the surveys so far

    def refresh(self, step: int, final: bool = False) -> None:
        """Rewrites the page if that is due. It only reads the trainer, and never raises: the first failure warns."""
        began = time.monotonic()
        if began < self._next_page and not final:
            return
        surveying = 0.0
        try:
            page, store = self._page, self._trainer.store
            surveying = self._survey_if_due(step, final)
            page.put(FILTERS, filters_section(self._trainer.network, lambda weight: store.value(weight).download()))
            facts = {"Device": f"{self._trainer.device}, in {self._trainer.precision}"}
            guard = page_guard("report", self.path)  # `convnet report` replaces this page with a fuller one.
            page.write(guard, step, facts, reloads=not final, batch_size=self._trainer.feed.combined_batch_size)
        except Exception as error:
            if not self._has_warned:
                warn(f"{self.path} is not up to date, but training continues: {error}")
            self._has_warned = True
        now = time.monotonic()
        self._next_page = now + max((now - began - surveying) / PAGE_FRACTION, MIN_PAUSE)

    @functools.cached_property
    def _page(self) -> Page:
        network, problem = self._trainer.network, "These come once training has run a little longer."
        return Page(network.model.name, network, Run(self._prefix).prefixes, problem)

    def _survey_if_due(self, step: int, final: bool) -> float:
        """Scores samples for the page if the budget allows. Returns the seconds that this took."""
        began = time.monotonic()
        budget = min((began - self._surveys_covered) * SURVEY_FRACTION, MAX_SURVEY)
        if budget < MIN_SURVEY and not final:
            return 0
        try:
            trainer, when = self._trainer, f"With the weights of step {step:,}."
            self._page.put_samples(trainer.network, lambda: trainer.store, max(budget, MIN_SURVEY), when)
        finally:
            seconds = time.monotonic() - began
            self._surveys_covered += seconds / SURVEY_FRACTION + seconds
        return seconds
