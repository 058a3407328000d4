"""Defines how library code counts its work for a progress bar, which the caller may supply."""

import contextlib
from collections.abc import Callable

# Takes the total amount of work. Its block yields a function that advances the bar by an amount.
ProgressBar = Callable[[int], contextlib.AbstractContextManager[Callable[[int], None]]]


def no_bar(total: int) -> contextlib.AbstractContextManager[Callable[[int], None]]:
    return contextlib.nullcontext(lambda count: None)
