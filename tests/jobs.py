"""Runs commands as several ranks, on this machine's loopback."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
from installed import ROOT
from project import read

from convnet.parallel import launcher

LONGEST = 240  # seconds; only a job that hangs meets it
RANK = (
    "import sys; from convnet.cli import main; from mpi4py import MPI; rank = MPI.COMM_WORLD.rank\n{}\nsys.exit(main())"
)


class Jobs:
    def __init__(self, mpiexec):
        self.mpiexec, self.placing, self._started = mpiexec, [], []
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = launcher.LOOPBACK | launcher.OPEN_MPI_SETTINGS | os.environ.copy() | {"PYTHONPATH": path}

    def start(self, ranks, *words):
        """Python, with these arguments; under mpiexec unless `ranks` is None."""
        placing = self.placing or ["-host", f"localhost:{ranks}"]
        launching = [self.mpiexec, "-n", ranks, *placing] * (ranks is not None)
        command = [*map(str, [*launching, sys.executable, *words])]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._started.append(
            subprocess.Popen(command, env=self.environment, text=True, preexec_fn=_hear_signals, **pipes)
        )
        return self._started[-1]

    def python(self, ranks, *words, fails=False):
        """Returns all that it printed."""
        job = self.start(ranks, *words)
        printed = job.communicate(timeout=LONGEST)[0]
        assert bool(job.returncode) == fails, printed
        return printed

    def run(self, ranks, *words, device="cpu", first="", fails=False):
        """A subcommand. Each rank runs the code `first`, which may read `rank`. All share one device."""
        device = "cuda:0" if device == "cuda" else device
        printed = self.python(ranks, "-c", RANK.format(first), *words, "--device", device, fails=fails)
        assert "Traceback" not in printed, printed
        return printed

    def train(self, ranks, *flags, **options):
        return self.run(ranks, "train", "net.pbtxt", "train.pbtxt", "valid.pbtxt", *flags, **options)

    def stop(self):
        for job in self._started:
            job.kill()
            job.wait()
            job.stdout.close()


def _hear_signals():
    """Even if the tests run in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def take_run(project):
    """The newest checkpoint, and the metrics of the training logs. It removes the run."""
    lines = [
        line.split() for path in sorted(Path("runs").glob("*_train.log")) for line in path.read_text().splitlines()
    ]
    result = read(project.newest()) | {f"step {line[0]}": np.array(line[2:], float) for line in lines}
    shutil.rmtree("runs")
    return result


def assert_alike(first, second):
    """But for the order of sums."""
    assert first.keys() == second.keys()
    for name, value in first.items():
        tolerance = 1e-4 * np.abs(value).max() + 1e-7
        np.testing.assert_allclose(second[name], value, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
