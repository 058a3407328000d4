"""Defines resizing with the nearest pixel, or with linear or cubic interpolation.

Sizes and coordinates are computed in float32, in ONNX Runtime's order, because their rounding decides which pixel is
the nearest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.onnx_writer import ABSENT, OnnxWriter, Tensor
from convnet.ir.ops.resampled import Resampled
from convnet.ir.ops.sides import per_side
from convnet.ir.tape import Tape
from convnet.ir.values import Shape
from convnet.support.errors import ConvnetError
from cudamat.ops.boxes import ReceptiveField
from cudamat.ops.resize import Resampling
from cudamat.runtime.memory import Buffer

TIE_TOLERANCE = 1e-6  # A coordinate this close to the middle between two pixels is a tie.
ONNX_COORDINATES = ("HALF_PIXEL", "ALIGN_CORNERS", "ASYMMETRIC", "PYTORCH_HALF_PIXEL")  # Our opset has these.


@dataclass(eq=False, kw_only=True)
class Resize(Resampled):
    """Resamples each frame to `size`, by `scale`, or to the size of a second input, whose values it does not read."""

    operand_counts = (0, 1)

    size: Sequence[int] = ()
    scale: Sequence[float] = ()
    mode: str = "LINEAR"
    coordinates: str = "HALF_PIXEL"
    rounding: str = "ROUND_PREFER_CEIL"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def describe(self) -> str:
        return f"resize {self.mode.lower()}{' antialiased' * self._is_antialiased}"

    @property
    def picks_fixed_pixels(self) -> bool:
        return bool(self.size)

    def output_shape(self) -> Shape:
        if bool(self.size or self.scale) == bool(self.inputs[1:]):
            raise ConvnetError("resize needs either a size or a scale, or else an OPERAND edge; give one of those.")
        if not abs(self.cubic_coefficient) <= 3:
            raise ConvnetError(f"cubic_coefficient is {self.cubic_coefficient:g}; it must be from -3 to 3.")
        if not self.scale:
            return self.shape_with(*per_side("size", self.size, self.inputs[-1].shape[:2]))
        if not all(0 < factor < math.inf for factor in self.scale):
            raise ConvnetError(f"scale is {min(self.scale):g}; it must be positive and finite.")
        if not self.size:
            return self.shape_with(*np.floor(self._scaled_sides))
        shape = self.shape_with(*per_side("size", self.size, (1, 1)))
        if np.abs(self._scaled_sides - shape[:2]).max() > 1:
            height, width = self._scaled_sides
            raise ConvnetError(
                f"scale makes its {self.x.shape} source {height:g}x{width:g} pixels, but size is {list(self.size)}; "
                "make them agree to within a pixel, or remove one."
            )
        return shape

    @property
    def _scales(self) -> np.ndarray:
        if self.scale:
            return np.array(per_side("scale", self.scale, (1.0, 1.0)), np.float32)
        return np.array(self.y.shape[:2], np.float32) / np.array(self.x.shape[:2], np.float32)

    @property
    def _scaled_sides(self) -> np.ndarray:
        with np.errstate(over="ignore"):
            return self._scales * np.array(self.x.shape[:2], np.float32)

    @property
    def _is_antialiased(self) -> bool:
        return self.antialias and self.mode != "NEAREST"

    def _is_copied(self, axis: int) -> bool:
        """Returns whether an axis stays as it is. As in ONNX Runtime, its scale may then be a little off 1."""
        ignores_scale = self._is_antialiased or self.x.shape == self.y.shape
        return self.x.shape[axis] == self.y.shape[axis] and (ignores_scale or self._scales[axis] == 1)

    def _positions(self, axis: int, pixels: np.ndarray) -> np.ndarray:
        """Returns where the result's `pixels` lie in the source."""
        i, scale, half = pixels.astype(np.float32), self._scales[axis], np.float32(0.5)
        extent, size = np.array([self.x.shape[axis], self.y.shape[axis]], np.float32)
        if self._is_copied(axis):
            return i
        match self.coordinates:
            case "ALIGN_CORNERS" | "PYTORCH_HALF_PIXEL" if size == 1:
                return 0 * i
            case "ALIGN_CORNERS":
                return i * np.float32(extent - 1) / np.float32(size - 1)
            case "ASYMMETRIC":
                return i / scale
            case "TF_HALF_PIXEL_FOR_NN":
                return (i + half) / scale
            case "HALF_PIXEL_SYMMETRIC":
                offset = extent * half * (np.float32(1) - size / (scale * extent))
                return (float(offset) + (pixels + 0.5) / float(scale) - 0.5).astype(np.float32)
        return (i + half) / scale - half

    def _widening(self, axis: int) -> float:
        """Returns the factor by which antialiasing widens the filter."""
        return max(1 / float(self._scales[axis]), 1) if self._is_antialiased and not self._is_copied(axis) else 1

    def _radius(self, axis: int) -> float:
        return (2 if self.mode == "CUBIC" else 1) * self._widening(axis)

    def resampling(self, axis: int) -> Resampling:
        extent, size, radius = self.x.shape[axis], self.y.shape[axis], self._radius(axis)
        positions = self._positions(axis, pixels := np.arange(size)).astype(float)
        if self.mode == "NEAREST":
            return Resampling.picking(self._nearest(positions).clip(0, extent - 1).astype(int), extent)
        sources = np.floor(positions - radius).astype(int)[:, None] + 1 + np.arange(math.ceil(2 * radius))
        weights = self._filter(np.abs(sources - positions[:, None]) / self._widening(axis))
        if self.exclude_outside:
            inside = weights * ((sources >= 0) & (sources < extent))
            weights = np.where(inside.sum(1, keepdims=True) != 0, inside, weights)
        weights /= weights.sum(1, keepdims=True)
        return Resampling.of(pixels[:, None], sources.clip(0, extent - 1), weights, size, extent)

    def _nearest(self, positions: np.ndarray) -> np.ndarray:
        below, above = np.floor(positions), np.ceil(positions)
        preferred = above if self.rounding.endswith("CEIL") else below
        if not self.rounding.startswith("ROUND"):
            return preferred
        return np.where(np.abs(positions - below - 0.5) <= TIE_TOLERANCE, preferred, np.round(positions))

    def _filter(self, distance: np.ndarray) -> np.ndarray:
        """Returns the triangle or Keys's cubic, in factors that are exactly 0 at whole distances."""
        if self.mode == "LINEAR":
            return np.maximum(1 - distance, 0)
        d, a = np.minimum(distance, 2), self.cubic_coefficient
        return (d - 1) * np.where(d < 1, (a + 2) * d * d - d - 1, a * (d - 2) ** 2)

    def receptive_field(self) -> list[ReceptiveField]:
        fields = []
        for axis in (0, 1):
            first, second = self._positions(axis, np.arange(2)).tolist()
            size = min(second - first or 1, 1) if self.mode == "NEAREST" else 2 * self._radius(axis)
            lead = {"FLOOR": 0, "CEIL": 1}.get(self.rounding, 0.5) if self.mode == "NEAREST" else 0.5
            fields.append(ReceptiveField(first + lead * (1 - size), second - first, size))
        return fields

    def lower(self, tape: Tape, inputs: Sequence[Buffer]) -> Sequence[Buffer]:
        return super().lower(tape, inputs[:1])

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        """Writes the weights themselves where the Resize of our opset cannot express them."""
        has_scales = bool(self.scale) and self.coordinates != "ALIGN_CORNERS"
        has_other_size = has_scales and (np.floor(self._scaled_sides) != self.y.shape[:2]).any()
        if has_other_size or self.coordinates not in ONNX_COORDINATES or self._is_antialiased:
            return super().to_onnx(onnx, x)
        attributes: dict[str, object] = {"mode": self.mode.lower()}
        attributes["coordinate_transformation_mode"] = self.coordinates.lower()
        if self.mode == "NEAREST":
            attributes["nearest_mode"] = self.rounding.lower()
        elif self.mode == "CUBIC":
            attributes |= {"cubic_coeff_a": float(self.cubic_coefficient), "exclude_outside": int(self.exclude_outside)}
        x = onnx.image(x, self.x.shape)
        if has_scales:
            return onnx.add("Resize", x, ABSENT, np.array([1, 1, *self._scales], np.float32), **attributes)
        leading = onnx.add("Slice", onnx.add("Shape", x), np.array([0]), np.array([2]))
        sizes = onnx.add("Concat", leading, np.array(self.y.shape[:2]), axis=0)
        return onnx.add("Resize", x, ABSENT, ABSENT, sizes, **attributes)
