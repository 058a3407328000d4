"""Draws tables and progress bars with Rich."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from rich import progress
from rich.console import Console
from rich.text import Text

from convnet.support.notices import PROGRESS, routing
from convnet.support.terminal import escape


class _EscapingConsole(Console):
    """Escapes every string where Rich turns it into text, whether it is a line, a table's cell or a title."""

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(escape(text), **options)


def open_console() -> Console:
    """Returns a console that escapes control characters and ignores markup. Off a terminal, nothing is wrapped."""
    console = _EscapingConsole(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console


@contextlib.contextmanager
def showing(bar: progress.Progress) -> Iterator[None]:
    """Shows the bar, and prints progress lines above it."""
    with bar, routing(PROGRESS, lambda _, line: bar.console.print(line, soft_wrap=True)):
        yield


@contextlib.contextmanager
def counting_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances a progress bar, which is shown only on a terminal."""
    bar = progress.Progress(console=open_console(), transient=True)
    with showing(bar) if bar.console.is_terminal else contextlib.nullcontext():
        yield functools.partial(bar.advance, bar.add_task("", total=total))
