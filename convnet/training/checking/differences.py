"""Computes central differences of a float32 function, and how far rounding and kinks may have moved them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudamat.runtime.memory import Buffer
from cudamat.runtime.program import Program

TOLERANCE = 0.01  # It is Toronto ConvNet's.
NOISE_STDS = 4  # This many standard deviations of a difference's noise are allowed for.
ROUNDING = float(np.finfo(np.float32).eps)
STEPS_ALONG = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # Weights and activations come in all sizes.


class Function:
    """Computes the sum of each result of `program` times its gradient, which is held at its present value.

    `is_constant` marks results that no input affects, such as a pad's fill. However large, they add no rounding error.
    """

    def __init__(
        self,
        program: Program,
        gradients: dict[Buffer, Buffer],
        scale: float = 1,
        is_constant: np.ndarray | bool = False,
    ) -> None:
        self._program = program
        program()
        self._terms = [(y, y.download(), scale * dy.download().astype(float)) for y, dy in gradients.items()]
        squares = (np.sum((np.where(is_constant, 0, start) * dy) ** 2) for _, start, dy in self._terms)
        self.rounding = ROUNDING * np.sqrt(sum(squares))

    def change(self) -> np.ndarray:
        """Returns the change since the start, for each result and each sample."""
        self._program()
        changes = []
        for y, start, dy in self._terms:
            now = y.download()  # An infinity that stays has not changed.
            changes.append((np.where(now == start, 0, now - start) * dy).sum((1, 2, 3)))
        return np.concatenate(changes)


class Slopes(NamedTuple):
    """Holds slopes. `numerical` and `noise` have a row for each step size, and a column for each of `analytical`."""

    analytical: np.ndarray
    numerical: np.ndarray
    noise: np.ndarray

    def error(self) -> float:
        """Returns Toronto ConvNet's measure: for the best step size, the mean of |difference / average|."""
        return float(np.min([_relative_error(self.analytical, row, 0) for row in self.numerical]))

    def unexplained_error(self) -> float:
        """Returns the error beyond the noise, for the clearest step size. A noisy one would excuse anything."""
        numerical, noise = self._clearest()
        return _relative_error(self.analytical, numerical, NOISE_STDS * np.maximum(noise, noise.mean()))

    def is_lost_in_noise(self) -> bool:
        numerical, noise = self._clearest()
        return bool(np.all(abs(numerical) <= NOISE_STDS * noise))

    def _clearest(self) -> tuple[np.ndarray, np.ndarray]:
        signals, noises = abs(self.numerical).sum(1), self.noise.sum(1)
        clarities = np.divide(signals, noises, out=np.zeros_like(signals), where=noises > 0)
        row = clarities.argmax() if clarities.max() > NOISE_STDS else noises.argmin()
        return self.numerical[row], self.noise[row]


class Variable:
    """Perturbs a buffer that `function` reads, and to which the backward pass gave `gradient`. Indices are flat."""

    def __init__(self, function: Function, buffer: Buffer, gradient: np.ndarray) -> None:
        self._function, self._buffer, self.gradient = function, buffer, gradient.ravel()
        self._values = buffer.download()

    def slopes_at(self, indices: np.ndarray, steps: Sequence[float]) -> Slopes:
        def measure(index: int, step: float) -> tuple[float, float]:
            pixel, channel = divmod(index, self._buffer.shape[-1])
            element = self._buffer.view((1,), start=pixel * self._buffer.pitch + channel)
            return self._slope(element, self._values.ravel()[index : index + 1], np.ones(1, np.float32), step)

        measured = np.array([[measure(index, step) for index in indices.tolist()] for step in steps])
        return Slopes(self.gradient[indices], measured[..., 0], measured[..., 1])

    def slope_along_gradient(self, generator: np.random.Generator) -> Slopes:
        """Moves all elements together, which stands far above the noise. A zero gradient gives a random direction."""
        largest = abs(self.gradient).max()
        direction = self.gradient / largest if largest > 0 else generator.uniform(-1, 1, self.gradient.size)
        direction = direction.astype(np.float32).reshape(self._values.shape)
        measured = np.array([[self._slope(self._buffer, self._values, direction, step)] for step in STEPS_ALONG])
        return Slopes(np.array([largest]), measured[..., 0], measured[..., 1])

    def _slope(self, buffer: Buffer, start: np.ndarray, direction: np.ndarray, step: float) -> tuple[float, float]:
        """Returns a slope and its noise. A kink adds the second difference to the noise, and rounding about as much."""
        ends, changes = (start + np.float32(step) * direction, start - np.float32(step) * direction), []
        for values in ends:
            buffer.upload(values)
            changes.append(self._function.change())
        buffer.upload(start)
        if not (distance := np.sum((ends[0] - ends[1]) * direction, dtype=float)):  # The step was rounded away.
            return 0, np.inf
        second = changes[0] + changes[1]
        noise = np.sqrt(np.sum(second**2) + np.sum(second) ** 2) + self._function.rounding
        return np.sum(changes[0] - changes[1]) / distance, noise / distance


def _relative_error(analytical: np.ndarray, numerical: np.ndarray, allowed: np.ndarray | float) -> float:
    """Returns the mean relative error of the elements where either slope is not 0."""
    counted = (analytical != 0) | (numerical != 0)
    excess = np.maximum(abs(analytical - numerical) - allowed, 0)[counted]
    averages = np.maximum(abs(analytical + numerical)[counted] / 2, np.finfo(np.float32).tiny)
    return float(np.mean(excess / averages)) if counted.any() else 0.0
