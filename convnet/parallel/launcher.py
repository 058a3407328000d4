"""Detects whether an MPI launcher started this process, and finds a launcher."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Sequence

OPEN_MPI_SIZE = "OMPI_COMM_WORLD_SIZE"
SIZES = (OPEN_MPI_SIZE, "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
SLURM_SIZES = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")


def launched_size() -> int | None:
    """Returns how many ranks a launcher started, or 0 if it does not say. Returns None for a process on its own."""
    sizes, tasks = _numbers_in(SIZES), _numbers_in(SLURM_SIZES)
    if os.environ.get("CONVNET_MPI", "").strip().lower() == "off" or not (sizes or "PMIX_RANK" in os.environ):
        return None
    size = [*sizes, *tasks, 0][0]
    return None if size == 1 and tasks else size  # Slurm offers every job an MPI, perhaps not mpi4py's.


def _numbers_in(variables: Sequence[str]) -> list[int]:
    return [int(text) for name in variables if (text := os.environ.get(name, "")).isdecimal()]


def find_mpiexec() -> str | None:
    """Returns mpi4py's launcher. The one beside this Python comes first, as mpi4py prefers the library beside it."""
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    return shutil.which("mpiexec", path=folders) if importlib.util.find_spec("mpi4py") else None
