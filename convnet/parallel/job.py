"""Runs a command alone, starts its ranks, or makes this process one of those."""

import contextlib
import io
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from convnet.parallel import launcher, local, supervising
from convnet.parallel.transport import LostRankError, Transport
from convnet.support.exceptions import ConvnetError
from convnet.support.notices import warn
from convnet.support.stopping import Stopped, StopSignals, exiting_on_signals, handling
from cudamat.cpu import loops
from cudamat.cpu.threads import allowed_cores, usable_cores
from cudamat.runtime.devices import get_device, gpu_count
from cudamat.runtime.errors import DeviceError

if TYPE_CHECKING:
    from convnet.parallel.group import RankGroup

Command = Callable[[], int]
Reporter = Callable[[Command], int]  # runs a command, and turns its error into a message and a status


def run(command: Command, arguments: Namespace, reporting_errors: Reporter, words: Sequence[str]) -> int:
    """`words` are the command as `convnet` takes it."""
    if arguments.devices and arguments.device:
        raise ConvnetError("--device and --devices both say where to run; leave out one.")
    if transport := _own_transport(arguments):
        try:
            return _run_as_rank(command, arguments, reporting_errors, transport)
        except LostRankError:
            transport.abort(1)
    if arguments.devices and len(arguments.devices) > 1 and launcher.launched_size() in (None, 1):
        return supervising.run_ranks(len(arguments.devices), [sys.executable, "-P", "-m", "convnet", *words])
    return _run_alone(command, arguments)


def _own_transport(arguments: Namespace) -> Transport | None:
    """Joins the job that this process is a rank of, if there is one."""
    if endpoint := local.inherited_endpoint():
        return local.LocalTransport(endpoint)
    if (size := launcher.launched_size()) is None:
        return None
    try:
        with handling([signal.SIGINT], signal.SIG_DFL):  # or a rank could wait in MPI's start for one that has left
            return _join_mpi(size)
    except ConvnetError:
        # A scheduler's job of one task needs no MPI, and Toronto's tool can do the work of all in one process.
        if size != 1 and "boards" not in arguments:
            raise
        return None


def _run_alone(command: Command, arguments: Namespace) -> int:
    arguments.device = arguments.devices[0] if arguments.devices else arguments.device
    with exiting_on_signals():
        return command()


def _run_as_rank(command: Command, arguments: Namespace, reporting_errors: Reporter, transport: Transport) -> int:
    """Gives `arguments` their `ranks`, and this one's `device`. Only the first rank prints."""
    from convnet.parallel.group import RankGroup

    ranks = RankGroup(transport)

    def with_the_others() -> int:
        with ranks.stopping_on(signals), ranks.together():
            _share_cores(ranks)
            arguments.ranks, arguments.device = ranks, _own_device(ranks, arguments)
            try:
                device = get_device(arguments.device)
            except DeviceError as error:  # a mistake, as against a device that fails
                raise ConvnetError(str(error)) from None
            ranks.settle_on(device)
            return command()

    with StopSignals() as signals:
        try:
            with (
                _own_output(ranks) as output,
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(ranks.remarks),
            ):
                status = reporting_errors(with_the_others)
        except Stopped:
            status = signals.status
        except LostRankError:
            raise
        except (SystemExit, OSError):  # its output was closed
            status = 1
        except Exception:  # the others must not wait for ever, even for a fault of ours
            traceback.print_exc()
            status = 1
        return ranks.leave(status)


class _Relayed(io.TextIOWrapper):
    """Open MPI gives a rank a terminal, even where the job's output goes into a file."""

    def isatty(self) -> bool:
        return False


def _own_output(ranks: "RankGroup") -> io.TextIOWrapper:
    descriptor = os.dup(sys.stdout.fileno()) if ranks.is_first else os.open(os.devnull, os.O_WRONLY)
    return _Relayed(os.fdopen(descriptor, "wb"), sys.stdout.encoding, "backslashreplace", line_buffering=True)


def _join_mpi(size: int) -> Transport:
    if launcher.OPEN_MPI_SIZE in os.environ:  # or mpi4py would take any other library that is beside it
        os.environ.setdefault("MPI4PY_MPIABI", "openmpi")
    try:
        from convnet.parallel.mpi import MpiTransport
    except (ImportError, RuntimeError) as error:
        raise ConvnetError(
            f"an MPI launcher started this, but mpi4py cannot be loaded ({str(error).splitlines()[0]}): "
            f"{launcher.remedy()}. With CONVNET_MPI=off, each process runs on its own."
        ) from None
    transport = MpiTransport()
    if size and size != transport.count:
        raise ConvnetError(
            f"the launcher started {size} ranks, but mpi4py's library sees {transport.count}, so they belong to "
            f"different MPIs; use --devices, or the library's own launcher ({launcher.find_mpiexec() or 'mpiexec'})."
        )
    return transport


def _own_device(ranks: "RankGroup", arguments: Namespace) -> str | None:
    place, neighbours = ranks.neighbours.index(ranks.index), len(ranks.neighbours)
    if listed := arguments.devices:
        if len(listed) == ranks.count:
            return listed[ranks.index]
        if len(listed) > neighbours:
            warn(f"a machine has only {neighbours} of the ranks, so {listed[neighbours]} is not used.")
        return listed[place % len(listed)]
    asked = (arguments.device or os.environ.get("CUDAMAT_DEVICE", "")).strip().lower()
    return f"cuda:{place % gpus}" if asked in ("", "cuda") and (gpus := gpu_count()) else arguments.device


def _share_cores(ranks: "RankGroup") -> None:
    """Among those that may run on the same ones, unless the user has chosen a number of threads."""
    own = allowed_cores()
    cores = ranks.gather(own)
    if not os.environ.get("OMP_NUM_THREADS"):
        rivals = sum(not own.isdisjoint(cores[index]) for index in ranks.neighbours)
        os.environ["OMP_NUM_THREADS"] = str(max(usable_cores() // rivals, 1))
        loops.set_thread_count(usable_cores())
