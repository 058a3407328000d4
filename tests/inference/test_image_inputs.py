"""Tests that Pillow images and uint8 arrays give the results of their files, and that a predictor survives a fork."""

import os
import signal
import threading

import numpy as np
import pytest
from PIL import Image

import convnet
from convnet import ConvnetError
from convnet.builder import Builder
from convnet.inference import runner
from convnet.toronto.python_class import ConvNet

SETTINGS = {"mean": [0.3, 0.4, 0.5], "std": [0.2]}


def load(save, channels=3, device="cpu", **settings):
    net = Builder("net")
    net.fc("output", net.input("input", channels, 6, 5, preprocessing=settings), 2)
    save(net.model)
    return convnet.load("net.pbtxt", device=device)


def files_of(pixels):
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"{number}.png")
    return [f"{number}.png" for number in range(len(pixels))]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("size", [(6, 5), (13, 17)])
@pytest.mark.parametrize("settings", [SETTINGS, SETTINGS | {"bgr": True}, SETTINGS | {"resize": 8}])
def test_every_form_of_an_image_gives_its_files_result(save, rng, device_name, size, settings):
    net, pixels = load(save, device=device_name, **settings), rng.integers(256, size=(2, *size, 3), dtype=np.uint8)
    expected, planar = net.predict(paths := files_of(pixels)), pixels.transpose(0, 3, 1, 2)
    for x in (pixels, planar, list(pixels), list(planar), map(Image.fromarray, pixels), [paths[0], pixels[1]]):
        assert_close(net.predict(x), expected)
    for x in (pixels[0], planar[0], Image.open(paths[0])):
        assert_close(net.predict(x), expected[:1])
    assert_close(net.predict(pixels, ten_crop=True), net.predict(paths, ten_crop=True))
    assert net.predict(pixels[:0]).shape == (0, 2)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(6, 5), (9, 8), (9, 8, 2), (9, 8, 4)])
def test_gray_and_transparent_arrays_are_converted_as_files_are(save, rng, channels, shape):
    net, pixels = load(save, channels, mean=[0.5]), rng.integers(256, size=(2, *shape), dtype=np.uint8)
    expected = net.predict(files_of(pixels))
    for x in (pixels, list(pixels)):
        assert_close(net.predict(x), expected)
    assert_close(net.predict(pixels[0]), expected[:1])


def test_floats_get_no_preprocessing_and_other_integers_are_ambiguous(save, rng):
    net, pixels = load(save, **SETTINGS), rng.integers(256, size=(2, 3, 6, 5))
    assert_close(net.features(pixels.astype(float), "input")["input"], pixels)
    with pytest.raises(ConvnetError, match=r"holds int64\. Convert it to uint8"):
        net.predict(pixels)
    with pytest.raises(ConvnetError, match=r"\(N, H, W, C\)"):
        net.predict(np.zeros((2, 7, 6, 5), np.uint8))


def test_bytes_of_any_number_of_channels_are_normalized(save, rng):
    net, pixels = load(save, 2, mean=[0.25, 0.5], std=[0.5]), rng.integers(256, size=(3, 2, 6, 5), dtype=np.uint8)
    expected = (pixels / 255 - np.reshape([0.25, 0.5], (2, 1, 1))) / 0.5
    assert_close(net.features(pixels, "input")["input"], expected)
    (toronto := ConvNet("net.pbtxt")).Fprop(pixels)
    assert_close(toronto.GetState("input"), expected.reshape(3, -1))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_predict_although_another_thread_was_predicting_at_the_fork(save, rng, monkeypatch):
    net, x = load(save, **SETTINGS), rng.standard_normal((1, 3, 6, 5))
    expected, is_inside, may_leave = net.predict(x), threading.Event(), threading.Event()
    monkeypatch.setattr(runner, "checked_bit_depth", lambda *_: is_inside.set() or may_leave.wait())
    thread = threading.Thread(target=net.predict, args=[Image.new("RGB", (9, 9))])
    thread.start()
    try:
        assert is_inside.wait(60)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(60)
                os._exit(0 if np.array_equal(net.predict(x), expected) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
    finally:
        may_leave.set()
        thread.join()
