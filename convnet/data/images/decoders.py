"""Decodes images on every core, in the background.

Pillow parses headers in Python, so beyond a few cores threads would queue for the GIL. Each thread here therefore
hands its work to a worker process. The workers do not use multiprocessing, which would import the user's script again
or fork a process that has a GPU open. They answer through pipes, because containers often have little shared memory.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Generic, TypeVar

import numpy as np

from convnet.data.images.formats.loading import Source
from convnet.data.images.transform import Transform, decode
from convnet.support.errors import ConvnetError
from cudamat.cpu.threads import usable_cores
from cudamat.runtime.processes import import_path

MIN_IMAGES_FOR_PROCESSES = 256  # With fewer, starting processes takes longer than it saves.
MAX_CORES = 64  # More would decode faster than a GPU can consume images.
MAX_VIEWS_PER_JOB = 16
MAX_SPARE_BLOCKS = 4
PIPE_BYTES = 1 << 20
THREAD_NAME = "convnet-images"
# Without these, glibc gives each image's memory back to the system, and faults it in again for the next.
WORKER_ENVIRONMENT = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}

Tasks = Sequence[tuple[Source, object]]  # images, each with its transform's argument, such as a seed
Problems = list[str | None]  # for each image, the reason why it could not be read, or None
Pixels = TypeVar("Pixels")


class Pending(Generic[Pixels]):
    """Holds images that are still being decoded."""

    def __init__(self, pixels: Pixels, jobs: list[Future[Problems]]) -> None:
        self._pixels, self._jobs = pixels, jobs

    def result(self) -> tuple[Pixels, dict[int, str]]:
        """Returns a row of bytes for each view, and the errors by image position. A bad image's rows are zeros."""
        problems = (reason for job in self._jobs for reason in job.result())
        return self._pixels, {position: reason for position, reason in enumerate(problems) if reason}


class Decoders:
    """Decodes about `count` images in all. Workers start when they are needed, and `close` stops them."""

    def __init__(self, transform: Transform, count: int) -> None:
        self.transform, self.cores = transform, min(usable_cores(), MAX_CORES)
        self._has_processes = count >= MIN_IMAGES_FOR_PROCESSES and bool(sys.executable)
        self._threads = ThreadPoolExecutor(self.cores, THREAD_NAME)
        self._workers: dict[int, _Worker] = {}  # by thread
        self._is_closed = False
        self._spare_blocks: deque[memoryview] = deque(maxlen=MAX_SPARE_BLOCKS)
        if not self._has_processes:  # Pillow warns of large images and odd metadata, for which we have our own rules.
            warnings.filterwarnings("ignore", module=r"PIL\.", append=True)

    def submit(self, tasks: Tasks) -> Pending[np.ndarray]:
        pixels = self._new_bytes(len(tasks) * self.transform.views * self.transform.view_bytes)
        by_image = pixels.reshape(len(tasks), self.transform.views, self.transform.view_bytes)
        per_job = max(min(-(-len(tasks) // self.cores), MAX_VIEWS_PER_JOB // self.transform.views), 1)
        jobs = [
            self._threads.submit(self._decode, tasks[first : first + per_job], by_image[first : first + per_job])
            for first in range(0, len(tasks), per_job)
        ]
        return Pending(pixels.reshape(-1, self.transform.view_bytes), jobs)

    def close(self) -> None:
        """Abandons pending work, and stops the workers."""
        self._is_closed = True
        for worker in list(self._workers.values()):
            worker.kill()
        # The garbage collector may call this from any thread, including one of ours.
        is_own_thread = threading.current_thread().name.startswith(THREAD_NAME)
        self._threads.shutdown(wait=not is_own_thread, cancel_futures=True)
        for worker in list(self._workers.values()):
            worker.stop()

    def _new_bytes(self, count: int) -> np.ndarray:
        """Returns uninitialized bytes. New pages are slow to touch, so a block is reused once its array is released."""
        block = memoryview(b"")
        with contextlib.suppress(IndexError):
            block = self._spare_blocks.pop()
        if len(block) < count:
            block = np.empty(count, np.uint8).data
        array = np.frombuffer(block, np.uint8, count)
        weakref.finalize(array, self._spare_blocks.append, block)
        return array

    def _decode(self, tasks: Tasks, out: np.ndarray) -> Problems:
        if not self._has_processes:
            decoded = [decode(self.transform, path, choice) for path, choice in tasks]
            out.reshape(-1).data[:] = b"".join(pixels for pixels, _ in decoded)
            return [problem for _, problem in decoded]
        # Try twice: a worker may be killed from outside, say for lack of memory, through no fault of the image.
        for _ in range(2):
            with contextlib.suppress(EOFError):
                return self._own_worker().decode(tasks, out)
            if len(tasks) > 1:
                return [self._decode([image], out[at : at + 1])[0] for at, image in enumerate(tasks)]
        out[:] = 0
        return ["its decoder crashed, or ran out of memory"]

    def _own_worker(self) -> "_Worker":
        thread = threading.get_ident()
        if (worker := self._workers.get(thread)) and not worker.is_stopped:
            return worker
        if self._is_closed:
            raise CancelledError
        try:
            worker = self._workers[thread] = _Worker(self.transform)
            worker.decode([], np.empty(0, np.uint8))  # A failure to start must not be blamed on an image.
        except (OSError, EOFError) as error:
            reason = error if isinstance(error, OSError) else "it ended at once; run it to see why"
            raise ConvnetError(f"cannot start `{' '.join(_Worker.command())}` to decode images: {reason}.") from None
        return worker


class _Worker:
    """Runs a worker process in its own session, where Ctrl-C does not reach it, so the parent can finish its step."""

    def __init__(self, transform: Transform) -> None:
        self._transform, self.is_stopped = transform, False
        self._process = subprocess.Popen(
            self.command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | WORKER_ENVIRONMENT | import_path() | {"OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout
        self._jobs, self._answers = self._process.stdin, self._process.stdout
        if sys.platform == "linux":
            import fcntl

            with contextlib.suppress(OSError):  # The system limits each user's memory for large pipes.
                fcntl.fcntl(self._answers, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    @staticmethod
    def command() -> list[str]:
        return [sys.executable, "-P", "-m", "convnet.data.images.worker"]

    def decode(self, tasks: Tasks, out: np.ndarray) -> Problems:
        """Decodes the images into `out`. Raises EOFError if the process has ended."""
        try:
            pickle.dump((self._transform, tasks), self._jobs)
            self._jobs.flush()
            self._answers.readinto(out.reshape(-1).data)  # type: ignore[attr-defined]
            return pickle.load(self._answers)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.stop()
            raise EOFError from None

    def kill(self) -> None:
        self.is_stopped = True
        self._process.kill()

    def stop(self) -> None:
        self.kill()
        self._process.wait()
        for pipe in (self._jobs, self._answers):
            with contextlib.suppress(OSError):
                pipe.close()
