"""Runs commands as several ranks, on this machine's loopback."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from installed import ROOT
from project import read, without_record

from convnet.parallel import local

LONGEST = 240  # Only a job that hangs takes this many seconds.
RANK = f"""
import json, os, sys
from convnet.cli import main
if "{local.VARIABLE}" in os.environ:
    rank = json.loads(os.environ["{local.VARIABLE}"])[0]
else:
    from mpi4py import MPI
    rank = MPI.COMM_WORLD.rank
{{}}
sys.exit(main())
"""
SUPERVISOR = (
    "import sys; from convnet.parallel import supervising as s; sys.exit(s.run_ranks(int(sys.argv[1]), sys.argv[2:]))"
)
MPI_SETTINGS = {
    **dict.fromkeys(
        ("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE", "NCCL_SOCKET_IFNAME", "OMPI_MCA_oob_tcp_if_include"),
        "lo",
    ),
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": "slot:oversubscribe",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
under_mpi = pytest.mark.parametrize("jobs", ["mpi"], indirect=True)
on_both_transports = pytest.mark.parametrize("jobs", ["local", "mpi"], indirect=True)


class Jobs:
    """Starts ranks with `mpiexec` or, if that is None, as --devices does."""

    def __init__(self, mpiexec):
        self.mpiexec, self._started = mpiexec, []
        self.entering, self.placing = [], []  # the words before `mpiexec`, and its flags that choose hosts
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = (MPI_SETTINGS if mpiexec else {}) | os.environ.copy() | {"PYTHONPATH": path}

    def start(self, ranks, *words):
        """Starts Python with these arguments in `ranks` ranks, or alone if that is None."""
        if ranks is None:
            launching = []
        elif self.mpiexec:
            launching = [*self.entering, self.mpiexec, "-n", ranks, *self.placing]
        else:
            launching = [sys.executable, "-c", SUPERVISOR, ranks]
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
        assert bool(job.returncode) == fails and (fails or "died" not in printed), printed
        return printed

    def run(self, ranks, *words, device="cpu", first="", fails=False):
        """Runs a subcommand. Each rank runs the code `first`, which may read `rank`. All share one device."""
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
    """Restores the default handlers, even if the tests run in the background, or under nohup."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def take_run(project):
    """Returns the newest checkpoint, and the metrics of the training logs. It removes the run."""
    lines = [
        line.split() for path in sorted(Path("runs").glob("*_train.log")) for line in path.read_text().splitlines()
    ]
    result = without_record(read(project.newest()))
    result |= {f"step {line[0]}": np.array(line[2:], float) for line in lines}
    shutil.rmtree("runs")
    return result


def assert_alike(first, second):
    """Asserts equality up to the rounding that the order of sums causes."""
    assert first.keys() == second.keys()
    for name, value in first.items():
        tolerance = 1e-4 * np.abs(value).max() + 1e-7
        np.testing.assert_allclose(second[name], value, rtol=0, atol=tolerance, equal_nan=False, err_msg=name)
