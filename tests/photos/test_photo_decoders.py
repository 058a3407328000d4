"""Tests the threads and processes that decode: order, crashes, and that none is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from convnet.data.images import decoders
from convnet.data.images.decoders import MIN_IMAGES_FOR_PROCESSES, Decoders
from convnet.data.images.transform import ImageTransform
from convnet.support.errors import ConvnetError

TRANSFORM = ImageTransform((4, 3), (4, 3))
CRASHING_WORKER = """
import os
from convnet.data.images import worker
usual = worker.decode
worker.decode = lambda cut, path, seed: os._exit(1) if path == "7.png" else usual(cut, path, seed)
worker.serve()
"""
PARENT = """
import sys
from convnet.data.images.decoders import Decoders
from convnet.data.images.transform import ImageTransform
decoders = Decoders(ImageTransform((4, 3), (4, 3)), 1000)
decoders.submit([("0.png", 0)] * 200).result()
print(*(worker._process.pid for worker in decoders._workers.values()), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def images(monkeypatch):
    """Writes images, each of which is as bright as its number."""
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    for number in range(50):
        Image.new("L", (8, 6), number).save(f"{number}.png")
    return [(f"{number}.png", 0) for number in range(50)]


@pytest.fixture
def pool(images):
    pool = Decoders(TRANSFORM, MIN_IMAGES_FOR_PROCESSES)
    yield pool
    pool.close()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("count", [1, MIN_IMAGES_FOR_PROCESSES])
@pytest.mark.parametrize("ten_crop", [False, True])
def test_rows_keep_their_order_and_bad_images_their_place(images, count, ten_crop):
    Path("17.png").write_text("no photo")
    os.rename("3.png", odd := os.fsdecode(b"caf\xe9 \n-3.png"))
    images[3] = odd, 0
    pool = Decoders(TRANSFORM._replace(ten_crop=ten_crop), count)
    pending = [pool.submit(images[first:end]) for first, end in ((0, 41), (41, 41), (41, 50))]
    pixels, problems = zip(*(batch.result() for batch in pending), strict=True)
    pool.close()
    expected = np.where(np.arange(50) == 17, 0, np.arange(50)).repeat(10 if ten_crop else 1)
    np.testing.assert_array_equal(np.concatenate(pixels), expected[:, None].repeat(36, 1))
    assert [list(batch) for batch in problems] == [[17], [], []]


def test_memory_is_reused_only_when_no_view_of_it_is_left(pool, images):
    kept = [pool.submit(images[number : number + 2]).result()[0][1, :5] for number in range(20)]
    assert [view[0] for view in kept] == list(range(1, 21))
    assert len({pool.submit(images[:2]).result()[0].ctypes.data for _ in range(40)}) < 8


def test_a_image_that_crashes_its_decoder_is_the_only_one_lost(images, monkeypatch):
    monkeypatch.setattr(decoders._Worker, "command", staticmethod(lambda: [sys.executable, "-c", CRASHING_WORKER]))
    pool = Decoders(TRANSFORM, MIN_IMAGES_FOR_PROCESSES)
    pixels, problems = pool.submit(images).result()
    pool.close()
    assert problems == {7: "its decoder crashed, or ran out of memory"}
    assert pixels[:, 0].tolist() == [number * (number != 7) for number in range(50)]


def test_workers_that_are_killed_are_replaced_and_no_image_is_blamed(pool, images):
    all_started = threading.Barrier(3)
    list(pool._threads.map(lambda _: (pool._own_worker(), all_started.wait(60)), range(3)))
    for worker in pool._workers.values():
        worker._process.kill()
    for number in range(9):
        pixels, problems = pool.submit([images[number]]).result()
        assert not problems and pixels[0, 0] == number


@pytest.mark.parametrize("command", [["/no/such/python"], [sys.executable, "-c", "raise SystemExit(1)"]])
def test_a_worker_that_cannot_start_is_an_error(images, monkeypatch, command):
    monkeypatch.setattr(decoders._Worker, "command", staticmethod(lambda: command))
    pool = Decoders(TRANSFORM, MIN_IMAGES_FOR_PROCESSES)
    with pytest.raises(ConvnetError, match="cannot start"):
        pool.submit(images).result()
    pool.close()


@pytest.mark.parametrize("has_begun", [False, True])
def test_closing_abandons_the_work_and_ends_every_process(pool, images, has_begun):
    if has_begun:
        pool.submit(images).result()
    pool.submit(images * 200)
    pool.close()
    assert all(worker._process.returncode is not None for worker in pool._workers.values())
    assert pool._workers or not has_begun


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_a_parent_that_never_closed_them(images, number):
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", PARENT], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as parent:
        workers = [int(word) for word in parent.stdout.readline().split()]
        assert workers and all(map(is_running, workers))
        parent.send_signal(number)
    for _ in range(300):
        if not any(map(is_running, workers)):
            return
        time.sleep(0.1)
    pytest.fail("a worker is still running")
