"""Keeps a run's page fresh while it trains."""

import functools
import time
from pathlib import Path

from convnet.formats.runs.files import RunFiles
from convnet.reports.document import page_guard
from convnet.reports.filters import filters_section
from convnet.reports.finding import Run
from convnet.reports.page import FILTERS, Page
from convnet.support.notices import warn
from convnet.training.trainer import Trainer

PAGE_SHARE, SURVEY_SHARE = 0.015, 0.015  # of the training's time
LEAST_PAUSE = 1  # seconds between pages
LEAST_SURVEY, MOST_SURVEY = 0.5, 5  # seconds


class LiveReport:
    """The first page and the last are always written. Others wait until training has earned the time for them."""

    def __init__(self, trainer: Trainer, files: RunFiles) -> None:
        self._prefix = files.model.with_suffix("")
        self.path = Path(f"{self._prefix}.html")
        self._trainer, self._has_warned = trainer, False
        self._next_page = time.monotonic()
        self._surveys_paid = self._next_page  # when training will have earned the time of the surveys so far

    def refresh(self, step: int, final: bool = False) -> None:
        """It only reads the trainer, and never raises: the first failure is a warning."""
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
                warn(f"{self.path} is not up to date, but training goes on: {error}")
            self._has_warned = True
        now = time.monotonic()
        self._next_page = now + max((now - began - surveying) / PAGE_SHARE, LEAST_PAUSE)

    @functools.cached_property
    def _page(self) -> Page:
        network, problem = self._trainer.network, "These come once training has run a little longer."
        return Page(network.model.name, network, Run(self._prefix).prefixes, problem)

    def _survey_if_due(self, step: int, final: bool) -> float:
        """Returns the seconds that it took."""
        began = time.monotonic()
        earned = min((began - self._surveys_paid) * SURVEY_SHARE, MOST_SURVEY)
        if earned < LEAST_SURVEY and not final:
            return 0
        try:
            trainer, when = self._trainer, f"With the weights of step {step:,}."
            self._page.put_cases(trainer.network, lambda: trainer.store, max(earned, LEAST_SURVEY), when)
        finally:
            seconds = time.monotonic() - began
            self._surveys_paid += seconds / SURVEY_SHARE + seconds
        return seconds
