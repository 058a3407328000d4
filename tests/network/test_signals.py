"""A signal stops a command wherever it arrives."""

import contextlib
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import pytest

from convnet.inference.row_writer import RowWriter
from convnet.support import atomic, stopping
from convnet.support.stopping import Stopped, StopSignals

TIMEOUT_SECONDS = 30  # Only a failing test waits this long.


def in_a_finalizer(number):
    class Mortal:
        def __del__(self):
            signal.raise_signal(number)

    Mortal()


def in_a_weakref_callback(number):
    mortal = set()
    reference = weakref.ref(mortal, lambda _: signal.raise_signal(number))
    del mortal, reference


def in_a_bare_except(number):
    with contextlib.suppress(BaseException):
        signal.raise_signal(number)


def turned_into_another_error(number):
    try:
        signal.raise_signal(number)
    except BaseException:
        raise RuntimeError("a library's own error") from None


PLACES = [in_a_finalizer, in_a_weakref_callback, in_a_bare_except, turned_into_another_error]
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def heard_signals():
    """Undoes nohup, and the shell's ignoring of Ctrl-C in a background job."""
    previous = {number: signal.signal(number, lambda *_: None) for number in stopping.SIGNALS}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("arrive", PLACES)
def test_extraction_stops_and_writes_nothing(project, monkeypatch, arrive):
    project.train("--max-iter", 1)
    monkeypatch.setattr(RowWriter, "append", lambda *_: arrive(signal.SIGINT))
    assert "Traceback" not in project.extract("--weights", "runs", status=130)
    monkeypatch.setattr(RowWriter, "append", lambda *_: arrive(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        project.extract("--weights", "runs")
    assert not list(Path().glob("features.h5*"))


@pytest.mark.parametrize("arrive", PLACES)
def test_a_swallowed_signal_still_interrupts_long_work(arrive):
    finished = False
    with StopSignals() as signals, pytest.raises(Stopped), signals.interrupting():
        arrive(signal.SIGTERM)
        threading.Event().wait(TIMEOUT_SECONDS)
        finished = True
    assert not finished and signals.status == 143


def test_further_signals_do_not_interrupt_the_clean_up():
    is_clean = False
    with pytest.raises(SystemExit, match="143"), stopping.exiting_on_signals():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGHUP)
            is_clean = True
    assert is_clean


def test_a_clean_up_that_hangs_times_out():
    program = """
import signal, time
from convnet.support import stopping
stopping.MAX_CLEANUP_SECONDS = 0.1
with stopping.exiting_on_signals():
    try:
        signal.raise_signal(signal.SIGTERM)
    finally:
        time.sleep(1000)
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=TIMEOUT_SECONDS).returncode == 143


def test_the_files_of_one_output_are_replaced_together(tmp_path, monkeypatch):
    def replace_and_signal(partial, place):
        replace(partial, place)
        signal.raise_signal(signal.SIGTERM)

    replace, paths = Path.replace, [tmp_path / "a", tmp_path / "b"]
    monkeypatch.setattr(Path, "replace", replace_and_signal)
    with pytest.raises(SystemExit, match="143"), stopping.exiting_on_signals(), atomic.replacing(*paths):
        pass
    assert sorted(tmp_path.iterdir()) == paths
