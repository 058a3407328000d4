"""Decodes photos on every core, in the background.

Pillow parses headers in Python, so beyond a few cores threads would queue for the interpreter. Each thread here
therefore hands its work to a process. Those are not multiprocessing's, which would import the user's script again, or
fork a process that has a GPU open; and they answer through pipes, as containers often have little shared memory.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from convnet.errors import ConvnetError
from convnet.photos.decoding import Cut, decode_all
from cudamat.cpu.threads import usable_cores

FEWEST_FOR_PROCESSES = 256  # photos; with fewer, starting processes takes longer than it saves
MOST_PER_JOB = 16  # views
PIPE_BYTES = 1 << 20

Photos = Sequence[tuple[str, int]]  # paths, each with the seed of its crop


class Pending:
    """Photos that are being decoded."""

    def __init__(self, pixels: np.ndarray, jobs: dict[int, Future[dict[int, str]]]) -> None:
        self._pixels, self._jobs = pixels, jobs

    def result(self) -> tuple[np.ndarray, dict[int, str]]:
        """A row of bytes for each view of each photo, and by the photo's position why any could not be read."""
        problems = {first + at: why for first, job in self._jobs.items() for at, why in job.result().items()}
        return self._pixels, problems


class Decoders:
    """For about `count` photos in all. Close it to stop its processes."""

    def __init__(self, cut: Cut, count: int) -> None:
        self.cut, self.cores = cut, usable_cores()
        self._has_processes = count >= FEWEST_FOR_PROCESSES and bool(sys.executable)
        self._threads = ThreadPoolExecutor(self.cores, "convnet-photos")
        self._workers: dict[int, _Worker] = {}  # by thread

    def submit(self, photos: Photos) -> Pending:
        views, most = self.cut.views, max(MOST_PER_JOB // self.cut.views, 1)
        pixels = np.empty((len(photos) * views, self.cut.view_bytes), np.uint8)
        each = min(-(-len(photos) // self.cores), most)
        jobs = {
            first: self._threads.submit(self._decode, photos[first : first + each], pixels[first * views :])
            for first in range(0, len(photos), each)
        }
        return Pending(pixels, jobs)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._workers:
            self._workers.popitem()[1].stop()

    def _decode(self, photos: Photos, rows: np.ndarray) -> dict[int, str]:
        thread, views = threading.get_ident(), self.cut.views
        out = rows[: len(photos) * views].reshape(-1).data
        if not self._has_processes:
            out[:], problems = decode_all(self.cut, photos)
            return problems
        worker = self._workers.get(thread) or self._workers.setdefault(thread, _Worker(self.cut))
        try:
            return worker.decode(photos, out)
        except (OSError, EOFError):
            self._workers.pop(thread).stop()
        if len(photos) == 1:
            rows[:views] = 0
            return {0: "its decoder crashed, or ran out of memory"}
        alone = (self._decode([photo], rows[at * views :]) for at, photo in enumerate(photos))
        return {at: problems[0] for at, problems in enumerate(alone) if problems}


class _Worker:
    def __init__(self, cut: Cut) -> None:
        command = [sys.executable, "-P", "-m", "convnet.photos.worker"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        pipe = subprocess.PIPE
        self._cut = cut
        try:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
            self._widen_pipe()
            self.decode([], memoryview(bytearray()))  # so that a failure to start is not blamed on a photo
        except (OSError, EOFError) as error:
            raise ConvnetError(f"cannot start `{' '.join(command)}` to decode photos ({error}).") from None

    def decode(self, photos: Photos, out: memoryview) -> dict[int, str]:
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs and answers
        pickle.dump((self._cut, photos), jobs)
        jobs.flush()
        problems = pickle.load(answers)
        if answers.readinto(out) != len(out):  # type: ignore[attr-defined]
            raise EOFError
        return problems

    def stop(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def _widen_pipe(self) -> None:
        if sys.platform == "linux" and self._process.stdout:
            import fcntl

            with contextlib.suppress(OSError):  # a user's share of large pipes is limited
                fcntl.fcntl(self._process.stdout, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
