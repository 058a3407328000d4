"""Tests the team of threads that the loops of a CPU program share."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from engines import CPU

from cudamat.cpu import loops
from cudamat.ops.epilogue import Epilogue, pointwise


def count_up(cpu, pixels, steps, between=()):
    """Runs loops of which each adds 1 to the result of the one before, and checks the last result."""
    engine, shape = CPU._replace(device=cpu), (1, pixels, 1, 100)
    first, second, one = engine.put(np.zeros(shape)), engine.poisoned(shape), engine.put(np.ones((1, 1, 1, 100)))
    there, back = (pointwise(x, y, Epilogue(bias=one)) for x, y in ((first, second), (second, first)))
    loops.run_with_team([*there, *between, *back] * steps)
    assert (first.download() == 2 * steps).all()


@pytest.mark.parametrize("threads", [1, 2, 9])
@pytest.mark.parametrize("pixels", [1, 700, 4000])
def test_each_loop_sees_all_of_the_one_before(cpu, set_thread_count, threads, pixels):
    set_thread_count(threads)
    count_up(cpu, pixels, 200)


def test_callers_have_their_own_teams(cpu, set_thread_count):
    set_thread_count(3)
    with ThreadPoolExecutor(3) as callers:
        list(callers.map(lambda _: count_up(cpu, 2000, 50), range(6)))


def test_a_loop_may_want_more_threads_than_the_team_has(cpu, set_thread_count):
    set_thread_count(2)
    count_up(cpu, 4000, 3, [functools.partial(set_thread_count, 5)])


def test_an_error_ends_the_calls_and_the_team(cpu, set_thread_count):
    def interrupt():
        raise KeyboardInterrupt

    set_thread_count(3)
    with pytest.raises(KeyboardInterrupt):
        loops.run_with_team([interrupt, pytest.fail])
    count_up(cpu, 4000, 3)


def test_a_process_can_exit_while_a_daemon_thread_leads_a_team():
    script = """
import functools, itertools, threading, time
from cudamat.cpu import loops
class SlowToDelete:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)
loops.set_thread_count(2)
started = threading.Event()
calls = itertools.cycle([started.set, functools.partial(time.sleep, 0.001)])
threading.Thread(target=loops.run_with_team, args=[calls], daemon=True).start()
started.wait()
slow = SlowToDelete()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
