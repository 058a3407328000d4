"""Starts the ranks of --devices on this machine, relays their output, and stops them together.

It uses no MPI, because MPICH's and Open MPI's launchers listen on every network interface even for a local job.
"""

import contextlib
import ctypes
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from convnet.parallel import local
from convnet.support.errors import ConvnetError
from convnet.support.stopping import MAX_CLEANUP_SECONDS, SIGNALS, handling
from cudamat.runtime.processes import import_path

PR_SET_PDEATHSIG = 1
POLL_SECONDS = 0.02
# These replace a cluster's settings, which are meant for jobs on several machines. Local GPUs need no network.
NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_NET": "Socket", "NCCL_RAS_ENABLE": "0"}
NCCL_ADDRESSES = ("NCCL_COMM_ID", "NCCL_SOCKET_FAMILY")

Rank = subprocess.Popen[bytes]


def run_ranks(count: int, command: Sequence[str], how_to_resume: str = "") -> int:
    """Runs `command` in `count` ranks, and returns the job's exit status. It raises an error if a rank dies."""
    signals: list[int] = []
    output_closed = threading.Event()
    with handling(SIGNALS, lambda number, _: signals.append(number)), contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(_relaying(stream, output_closed)) for stream in (sys.stdout, sys.stderr)]
        with local.endpoints(count) as endpoints:
            ranks = [stack.enter_context(_running(command, endpoint, *outputs)) for endpoint in endpoints]
        _wait(ranks, signals, output_closed)
        statuses = [rank.poll() or 0 for rank in ranks]
    if signals:
        return 128 + signals[0]
    if output_closed.is_set():
        return 1
    if (lowest := min(statuses)) < 0:
        hint = ", as happens when memory runs out" * (lowest == -signal.SIGKILL)
        cause = f"signal {-lowest} ({signal.strsignal(-lowest)}){hint}"
        raise ConvnetError(f"rank {statuses.index(lowest)} died of {cause}. {how_to_resume}")
    return max(statuses)


def _wait(ranks: Sequence[Rank], signals: Sequence[int], output_closed: threading.Event) -> None:
    """Returns when all ranks have ended, or when those that are left must be killed.

    A signal or a closed output reaches the ranks as SIGTERM, on which they save and stop. That may take long, so they
    are killed only if a signal comes again later, or if they outlive a rank that has failed.
    """
    stopped_at = failed_at = math.inf
    seen = 0
    while None in (statuses := [rank.poll() for rank in ranks]):
        now, is_signaled, seen = time.monotonic(), len(signals) > seen, len(signals)
        if any(statuses):
            failed_at = min(failed_at, now)
        if now > failed_at + MAX_CLEANUP_SECONDS or (is_signaled and now > stopped_at + MAX_CLEANUP_SECONDS):
            return
        if stopped_at == math.inf and (signals or output_closed.is_set()):
            stopped_at = now
            for rank in ranks:
                rank.terminate()
        time.sleep(POLL_SECONDS)


@contextlib.contextmanager
def _running(command: Sequence[str], endpoint: local.Endpoint, stdout: int, stderr: int) -> Iterator[Rank]:
    """Starts a rank in a session of its own, so that the terminal's signals reach only the supervisor."""
    inherited = {name: value for name, value in os.environ.items() if name not in NCCL_ADDRESSES}
    with subprocess.Popen(
        command,
        env=inherited | NCCL_ON_LOOPBACK | import_path() | endpoint.environment,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        pass_fds=endpoint.descriptors,
        start_new_session=True,
        preexec_fn=_dying_with_this_process(),
    ) as rank:
        try:
            yield rank
        finally:
            rank.kill()


def _dying_with_this_process() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


@contextlib.contextmanager
def _relaying(output: TextIO, output_closed: threading.Event) -> Iterator[int]:
    """Yields a descriptor whose lines go to `output`. It stays writable if that closes, so the ranks can still save."""
    source, descriptor = os.pipe()
    relay = threading.Thread(target=_relay, args=(source, output, output_closed))
    relay.start()
    try:
        yield descriptor
    finally:
        os.close(descriptor)
        relay.join()


def _relay(source: int, output: TextIO, output_closed: threading.Event) -> None:
    with open(source, errors="backslashreplace") as lines:
        for line in lines:
            try:
                print(line, end="", file=output, flush=True)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
                output_closed.set()
