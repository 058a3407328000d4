"""Keeps a run's page fresh while it trains."""

import html

from convnet.files import replacing
from convnet.notices import warn
from convnet.runs import RunFiles
from convnet.training.trainer import Trainer


class LiveReport:
    def __init__(self, trainer: Trainer, files: RunFiles) -> None:
        self.path = files.model.with_suffix(".html")
        self._trainer, self._has_warned = trainer, False

    def refresh(self, step: int, final: bool = False) -> None:
        """It never raises: the first failure is a warning."""
        try:
            with replacing(self.path) as (file,):
                file.write(f"<!doctype html><title>{html.escape(self._trainer.model.name)}</title>Step {step}".encode())
        except Exception as error:
            if not self._has_warned:
                warn(f"the page {self.path} is not being kept fresh: {error}")
            self._has_warned = True
