"""Shows a run's progress: a bar in a terminal or a notebook, with the log's lines, which alone go anywhere else."""

import contextlib
import html
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich import progress

from convnet.formats.pbtxt.network import Network
from convnet.support.console import open_console, showing
from convnet.support.notices import PROGRESS, routing
from convnet.support.terminal import say
from convnet.training.progress import UpdateBar

NOTEBOOK_SECONDS = 0.25  # between updates, because a notebook's server limits the rate of messages


@contextlib.contextmanager
def show_progress(network: Network, first_step: int, last_step: int) -> Iterator[UpdateBar | None]:
    """Prints progress on standard output during the block. Give it to `run_training` as its `display`."""
    with routing(PROGRESS, lambda _, line: say(line, flush=True)):
        if ipython := _notebook():
            bar = _notebook_bar(ipython, first_step, last_step)
        else:
            bar = _terminal_bar(first_step, last_step)
        with bar as update:
            yield update


def _notebook() -> Any:
    """Returns the IPython module if this process is a Jupyter kernel. It is never imported here."""
    ipython = sys.modules.get("IPython")
    return ipython if ipython and getattr(ipython.get_ipython(), "kernel", None) else None


@contextlib.contextmanager
def _terminal_bar(first_step: int, last_step: int) -> Iterator[UpdateBar | None]:
    console = open_console()
    if not console.is_terminal or console.is_dumb_terminal:
        yield None
        return
    text = progress.TextColumn("{task.description}", markup=False)
    bar = progress.Progress(
        progress.MofNCompleteColumn(), progress.BarColumn(bar_width=None), text, console=console, transient=True
    )
    task = bar.add_task("", total=last_step, completed=first_step)
    with showing(bar):
        yield lambda step, status: bar.update(task, completed=step, description=status)


@contextlib.contextmanager
def _notebook_bar(ipython: Any, first_step: int, last_step: int) -> Iterator[UpdateBar | None]:
    """Shows an HTML bar, which needs no widgets and stays in the saved notebook."""

    def output(step: int, status: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{last_step}" style="width: 20em; vertical-align: middle"></progress>'
        text = f"{step}/{last_step}  {status}"
        return {"text/html": f'{bar} <span style="white-space: pre">{html.escape(text)}</span>', "text/plain": text}

    latest, shown_at = output(first_step, ""), -NOTEBOOK_SECONDS
    handle = ipython.display.display(latest, raw=True, display_id=True)

    def update(step: int, status: str) -> None:
        nonlocal latest, shown_at
        latest = output(step, status)
        if time.monotonic() - shown_at >= NOTEBOOK_SECONDS:
            handle.update(latest, raw=True)
            shown_at = time.monotonic()

    try:
        yield update
    finally:
        handle.update(latest, raw=True)
