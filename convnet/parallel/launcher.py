"""Knows MPI's launchers: whether one started this process, and how to start one."""

import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence

from convnet import ConvnetError
from convnet.children import import_path
from convnet.parallel.supervising import supervise
from cudamat.runtime.extras import how_to_install

OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
SIZES = (OPEN_MPI_SIZE, "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
SLURM_SIZES = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
# Ranks on one machine need no network.
LOOPBACK = dict.fromkeys(
    ("UCX_NET_DEVICES", "FI_TCP_IFACE", "FI_SOCKETS_IFACE", "NCCL_SOCKET_IFNAME", "OMPI_MCA_oob_tcp_if_include"),
    "lo" if sys.platform == "linux" else "lo0",
) | {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader"}
OPEN_MPI_SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}  # as in a container


def is_switched_off() -> bool:
    return os.environ.get("CONVNET_MPI", "").strip().lower() == "off"


def launched_size() -> int | None:
    """How many ranks a launcher started, this among them; 0 if it does not say. None for a process on its own."""
    sizes, tasks = _numbers_in(SIZES), _numbers_in(SLURM_SIZES)
    if is_switched_off() or not (sizes or "PMIX_RANK" in os.environ):
        return None
    size = [*sizes, *tasks, 0][0]
    return None if size == 1 and tasks else size  # Slurm offers MPI to every job, and perhaps not mpi4py's kind


def _numbers_in(variables: Sequence[str]) -> list[int]:
    return [int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()]


def has_mpi4py() -> bool:
    return importlib.util.find_spec("mpi4py") is not None


def remedy() -> str:
    return f"{how_to_install('mpi')} for this machine's MPI, or with 'mpich' in place of 'mpi' to get one too"


def find_mpiexec() -> str | None:
    """The one beside this Python comes first, as mpi4py prefers the library beside it."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return shutil.which("mpiexec", path=folders) if has_mpi4py() and not is_switched_off() else None


def start(ranks: int, words: Sequence[str]) -> int:
    """Runs `convnet WORDS` in so many ranks on this machine, and returns the job's status."""
    if is_switched_off():
        raise ConvnetError("several devices need MPI, but CONVNET_MPI is off; unset it.")
    if not (mpiexec := find_mpiexec()):
        raise ConvnetError(f"several devices need mpi4py and MPI's mpiexec: {remedy()}.")
    placing = ["-n", str(ranks), "-host", f"localhost:{ranks}", "--bind-to", "none"]
    command = [mpiexec, *placing, sys.executable, "-P", "-m", "convnet", *words]
    return supervise(command, LOOPBACK | OPEN_MPI_SETTINGS | os.environ.copy() | import_path())
