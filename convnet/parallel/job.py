"""Runs a command in this process alone, starts a rank per device, or joins a job as one of its ranks."""

import contextlib
import importlib.util
import io
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convnet.parallel import launcher, local, supervising
from convnet.parallel.group import RankGroup
from convnet.parallel.ranks import SINGLE_PROCESS, Ranks
from convnet.parallel.transport import LostRankError, Transport
from convnet.support.exceptions import ConvnetError
from convnet.support.notices import warn
from convnet.support.stopping import Stopped, StopSignals, exiting_on_signals, handling
from cudamat.cpu import loops
from cudamat.cpu.threads import usable_cores
from cudamat.runtime.devices import get_device, gpu_count
from cudamat.runtime.errors import DeviceError
from cudamat.runtime.extras import how_to_install
from cudamat.runtime.processes import allowed_cores

Command = Callable[[str | None, Ranks], int]  # takes this process's device and the ranks, and returns the exit status
Reporter = Callable[[Callable[[], int]], int]  # runs a function, and turns its error into a message and a status


class JobRequest(NamedTuple):
    """Says where to run: on `device`, or with a rank on each of the `devices`."""

    device: str | None
    devices: Sequence[str] | None
    needs_mpi: bool = True  # whether a launcher's job fails, rather than runs alone, if MPI cannot be used


def run(command: Command, request: JobRequest, reporting_errors: Reporter, argv: Sequence[str]) -> int:
    """Runs the command, and returns the job's exit status. Ranks that it starts run `convnet` with `argv`."""
    device, devices, needs_mpi = request
    if devices and device:
        raise ConvnetError("--device and --devices both say where to run; leave out one.")
    flag = "" if argv[0] == "extract" else " with --resume"
    how_to_resume = f"To continue from what was last saved, run the same command again{flag}."
    if transport := _own_transport(needs_mpi, how_to_resume):
        try:
            return _run_as_rank(command, request, reporting_errors, transport)
        except LostRankError:
            transport.abort(1)
    if devices and len(devices) > 1 and launcher.launched_size() in (None, 1):
        return supervising.run_ranks(len(devices), [sys.executable, "-P", "-m", "convnet", *argv], how_to_resume)
    with exiting_on_signals():
        return command(devices[0] if devices else device, SINGLE_PROCESS)


def _own_transport(needs_mpi: bool, how_to_resume: str) -> Transport | None:
    """Joins the job that this process is a rank of, if there is one."""
    if endpoint := local.inherited_endpoint():
        return local.LocalTransport(endpoint)
    if (size := launcher.launched_size()) is None:
        return None
    try:
        # With Python's handler, a rank could wait in MPI's start-up for one that has left.
        with handling([signal.SIGINT], signal.SIG_DFL):
            return _join_mpi(size, how_to_resume)
    except ConvnetError:
        if size != 1 and needs_mpi:  # A scheduler's job of one task needs no MPI.
            raise
        return None


def _run_as_rank(command: Command, request: JobRequest, reporting_errors: Reporter, transport: Transport) -> int:
    """Runs the command as one rank of a job. Only rank 0 prints."""
    ranks = RankGroup(transport)

    def run_in_group() -> int:
        with ranks.stopping_on(signals), ranks.together():
            _divide_cores(ranks)
            device_name = _own_device(ranks, request)
            try:
                device = get_device(device_name)
            except DeviceError as error:  # This is the user's mistake, unlike a device that fails later.
                raise ConvnetError(str(error)) from None
            ranks.set_device(device)
            return command(device_name, ranks)

    with StopSignals() as signals:
        try:
            with (
                _own_output(ranks) as output,
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(ranks.stderr),
            ):
                status = reporting_errors(run_in_group)
        except Stopped:
            status = signals.status
        except LostRankError:
            raise
        except (SystemExit, OSError):  # Its output was closed.
            status = 1
        except Exception:  # The other ranks must not wait forever, even after a bug.
            traceback.print_exc()
            status = 1
        return ranks.leave(status)


class _RelayedOutput(io.TextIOWrapper):
    """Is never a terminal. Open MPI gives a rank one even where the job's output goes into a file."""

    def isatty(self) -> bool:
        return False


def _own_output(ranks: RankGroup) -> io.TextIOWrapper:
    descriptor = os.dup(sys.stdout.fileno()) if ranks.is_first else os.open(os.devnull, os.O_WRONLY)
    return _RelayedOutput(os.fdopen(descriptor, "wb"), sys.stdout.encoding, "backslashreplace", line_buffering=True)


def _join_mpi(size: int, how_to_resume: str) -> Transport:
    if launcher.OPEN_MPI_SIZE in os.environ:  # Otherwise mpi4py would take any other MPI that is beside it.
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    try:
        from convnet.parallel.mpi import MpiTransport
    except (ImportError, RuntimeError) as error:
        remedy = f"{how_to_install('mpi')}, which uses this machine's MPI"
        if importlib.util.find_spec("mpi4py"):
            remedy = "add the folder of the launcher's libmpi to LD_LIBRARY_PATH"
        raise ConvnetError(
            f"an MPI launcher started this, but mpi4py cannot be loaded ({str(error).splitlines()[0]}): {remedy}. "
            "With CONVNET_MPI=off, each process runs on its own."
        ) from None
    transport = MpiTransport(how_to_resume)
    if size and size != transport.count:
        raise ConvnetError(
            f"the launcher started {size} ranks, but mpi4py's library sees {transport.count}, so they belong to "
            f"different MPIs; use --devices, or the library's own launcher ({launcher.find_mpiexec() or 'mpiexec'})."
        )
    return transport


def _own_device(ranks: RankGroup, request: JobRequest) -> str | None:
    local_rank, neighbors = ranks.neighbors.index(ranks.index), len(ranks.neighbors)
    if listed := request.devices:
        if len(listed) == ranks.count:
            return listed[ranks.index]
        if len(listed) > neighbors:
            warn(f"a machine has only {neighbors} of the ranks, so {listed[neighbors]} is not used.")
        return listed[local_rank % len(listed)]
    asked = (request.device or os.environ.get("CUDAMAT_DEVICE", "")).strip().lower()
    return f"cuda:{local_rank % gpus}" if asked in ("", "cuda") and (gpus := gpu_count()) else request.device


def _divide_cores(ranks: RankGroup) -> None:
    """Divides the cores among the ranks that may run on them, unless the user has chosen a number of threads."""
    own = allowed_cores()
    cores = ranks.gather(own)
    if not os.environ.get("OMP_NUM_THREADS"):
        sharing = sum(not own.isdisjoint(cores[index]) for index in ranks.neighbors)
        os.environ["OMP_NUM_THREADS"] = str(max(usable_cores() // sharing, 1))
        loops.set_thread_count(usable_cores())
