"""Decides when a run saves without being told to: after each validation and by the clock, within a budget of time."""

import contextlib
import time
from collections.abc import Callable, Iterator

BUDGET = 0.01  # the fraction of a run's time that saving may take
FREE_SECONDS = 0.25  # an extra allowance, so that a short run of a small model saves at every validation
# The clock saves once a tenth of the time so far is unsaved, within these bounds, so a long run writes little.
UNSAVED_FRACTION, MIN_SECONDS, MAX_SECONDS = 0.1, 20.0, 600.0
MAX_QUICK_BYTES = 16 << 20  # Saving more weights than this takes longer than FREE_SECONDS.


class Autosave:
    """Schedules automatic saves. A save that the budget does not cover is postponed until it does.

    The cost of the first save is unknown. With many `weight_bytes`, that save waits for the clock.
    """

    def __init__(self, weight_bytes: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._first_wait = clock, MIN_SECONDS * (weight_bytes > MAX_QUICK_BYTES)
        self._started = self._last_saved = clock()
        self._spent = self._last_cost = 0.0
        self._has_validated = False

    def record_validation(self) -> None:
        self._has_validated = True

    def is_due(self) -> bool:
        now = self._clock()
        elapsed = now - self._started
        period = min(max(UNSAVED_FRACTION * elapsed, MIN_SECONDS), MAX_SECONDS)
        is_wanted = (self._has_validated and elapsed >= self._first_wait) or now - self._last_saved >= period
        return is_wanted and self._spent + self._last_cost <= FREE_SECONDS + BUDGET * elapsed

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Times a save. A requested save is not charged to the budget, so it cannot postpone later ones for long."""
        began, is_automatic = self._clock(), self.is_due()
        yield
        self._last_saved, self._has_validated = self._clock(), False
        self._last_cost = self._last_saved - began
        self._spent += self._last_cost * is_automatic
