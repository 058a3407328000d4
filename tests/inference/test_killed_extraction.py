"""Real processes are killed in the middle of an extraction's writes, and run again."""

import os
import re
import signal
import subprocess
import sys

import pytest
from extractions import LAYERS, contents

# The process signals itself at the given call of a function. A write that is killed has written half of its bytes.
KILLED = """
import importlib, itertools, os, signal, sys, threading
from convnet.cli import main
from convnet.inference import row_writer

place, turn, number, *words = sys.argv[1:]
module, name = place.rsplit(".", 1)
owner = row_writer.RowWriter if module == "RowWriter" else importlib.import_module(module)
real, calls = getattr(owner, name), itertools.count()

def hooked(*arguments):
    if next(calls) == int(turn):
        if name == "write_at":
            real(*arguments[:2], arguments[2][: len(arguments[2]) // 2])
        os.kill(os.getpid(), int(number))
        threading.Event().wait(60)
    return real(*arguments)

setattr(owner, name, hooked)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(main([*words, "--device", "cpu"]))
"""
WRITE = "convnet.inference.row_writer.write_at"
WRITES_PER_BATCH = 4  # Three layers and a line of the journal, whose header comes first.


def kill(extractions, place, turn, number, output):
    words = extractions.words(*LAYERS, output=output)
    done = subprocess.run(
        [sys.executable, "-c", KILLED, place, str(turn), str(int(number)), *words], capture_output=True
    )
    assert done.returncode == (-number if number == signal.SIGKILL else 128 + number), done.stderr
    assert b"Traceback" not in done.stderr
    return done.stderr.decode()


@pytest.mark.parametrize("output", ["out/f.h5", "out/f.npy"])
def test_kills_in_the_middle_of_writes(extractions, rng, output):
    extractions.go(*LAYERS, "--mean", 0.1, output=output)
    earlier, batches = contents("out"), 0
    for turn in [*rng.integers(5, 9, size=1), *rng.integers(4, 10, size=2)]:
        kill(extractions, WRITE, turn, signal.SIGKILL, output)
        batches += (turn - (not batches)) // WRITES_PER_BATCH
        assert earlier.items() < contents("out").items()
    extractions.assert_finishes(*LAYERS, done=4 * batches, output=output)


@pytest.mark.parametrize("output", ["out/f.h5", "out/f.npy"])
def test_a_kill_just_before_the_output_appears(extractions, output):
    kill(extractions, "convnet.support.atomic._rename", 0, signal.SIGKILL, output)
    assert all(name.endswith(".partial") for name in os.listdir("out"))
    extractions.assert_finishes(*LAYERS, done=22, output=output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_no_batch(extractions, number):
    printed = kill(extractions, "RowWriter.append", 3, number, "out/f.h5")
    assert re.search(r"12 of the 22 images are saved in out/f.h5.partial", printed)
    extractions.assert_finishes(*LAYERS, done=12)
