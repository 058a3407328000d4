"""Trains a restricted Boltzmann machine by one-step contrastive divergence, in the style of upstream cudamat.

DATA is an HDF5 file whose dataset `train` has a row for each image, such as examples/mnist/prepare.py writes.
"""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

import cudamat as cm

LEARNING_RATE, MOMENTUM = 0.05, 0.5


class Rbm:
    """Holds a restricted Boltzmann machine. Each sample is a column."""

    def __init__(self, visibles: int, hiddens: int, batch_size: int) -> None:
        self.v, self.h = cm.empty((visibles, batch_size)), cm.empty((hiddens, batch_size))
        self.batch, self.errors = cm.empty_like(self.v), cm.empty((1, batch_size))
        self.weights = cm.empty((visibles, hiddens)).fill_with_randn().mult(0.01)
        self.v_bias, self.h_bias = cm.empty((visibles, 1)), cm.empty((hiddens, 1))
        self.parameters = self.weights, self.v_bias, self.h_bias
        self.updates = [cm.empty_like(parameter) for parameter in self.parameters]

    def learn(self) -> None:
        """Takes one step on `batch`, and adds each sample's squared reconstruction error to `errors`."""
        self.observe(self.batch, 1, MOMENTUM)
        self.h.sample_bernoulli()
        cm.dot(self.weights, self.h, target=self.v).add_col_vec(self.v_bias).apply_sigmoid()
        self.observe(self.v, -1, 1)
        for parameter, update in zip(self.parameters, self.updates, strict=True):
            parameter.add_mult(update, LEARNING_RATE / self.batch.shape[1])
        self.errors.add_sqsums(self.v.subtract(self.batch), 0)

    def observe(self, v: cm.CUDAMatrix, sign: int, keep: float) -> None:
        """Infers `h`, and adds one phase's statistics to the updates."""
        cm.dot(self.weights.T, v, target=self.h).add_col_vec(self.h_bias).apply_sigmoid()
        self.updates[0].add_dot(v, self.h.T, sign, keep)
        self.updates[1].add_sums(v, 1, sign, keep)
        self.updates[2].add_sums(self.h, 1, sign, keep)


def step_of(rbm: Rbm, captured: bool) -> Callable[[], None]:
    if not captured:
        return rbm.learn
    with cm.capture() as step:
        rbm.learn()
    return step.replay


def run_epoch(rbm: Rbm, step: Callable[[], None], data: cm.CUDAMatrix) -> float:
    """Returns the mean squared error of a pixel."""
    (pixels, size), batches = rbm.batch.shape, data.shape[1] // rbm.batch.shape[1]
    rbm.errors.assign(0)
    for start in range(0, batches * size, size):
        rbm.batch.assign(data.col_slice(start, start + size))  # A capture would freeze this slice.
        step()
    return rbm.errors.sum() / (batches * size * pixels)


def read_images(path: Path) -> np.ndarray:
    """Returns a column for each image, scaled to [0, 1]."""
    try:
        with h5py.File(path) as file:
            images = np.asarray(file["train"], np.float32)
        return images.reshape(len(images), -1).T / max(images.max(), 1)
    except (OSError, KeyError, TypeError, ValueError):
        sys.exit(f"error: {path} is not an HDF5 file with images in 'train'; examples/mnist/prepare.py writes one.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, nargs="?", default=Path(__file__).resolve().parents[1] / "mnist" / "mnist.h5"
    )
    parser.add_argument("--hiddens", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--no-capture", action="store_true", help="launch each operation on its own")
    arguments = parser.parse_args()
    images = read_images(arguments.data)
    if arguments.hiddens < 1 or not 0 < arguments.batch_size <= images.shape[1]:
        parser.error(f"--hiddens must be positive, and --batch-size from 1 to {images.shape[1]}")
    try:
        cm.CUDAMatrix.init_random(1)
        data, rbm = cm.CUDAMatrix(images), Rbm(len(images), arguments.hiddens, arguments.batch_size)
        step = step_of(rbm, not arguments.no_capture)
        for epoch in range(1, arguments.epochs + 1):
            start_time = time.perf_counter()
            print(f"epoch {epoch}: error {run_epoch(rbm, step, data):.5f} in {time.perf_counter() - start_time:.3f} s")
    except cm.CUDAMatException as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
