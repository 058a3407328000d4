"""Defines batch norm. Each pass is two nodes: one makes a table of coefficients, and one applies it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from convnet.ir.nodes import Affine, ChannelStatistics, ImageNode, Node
from convnet.ir.non_finite import NonFinite
from convnet.ir.onnx_writer import OnnxWriter, Tensor
from convnet.ir.op import Backward, Op
from convnet.ir.ops.conv_nodes import InputGradient, InputReader
from convnet.ir.parameters import Parameter
from convnet.ir.tape import Tape
from convnet.ir.weights import Weights
from cudamat.ops import batch_norm, conv_batch_norm
from cudamat.ops.epilogue import PLAIN, ChannelSums, Epilogue
from cudamat.ops.images import pixels_of
from cudamat.runtime.launch import Launch
from cudamat.runtime.memory import Buffer


@dataclass(eq=False, kw_only=True)
class BatchNorm(Op):
    """Follows PyTorch if it `is_standard`, and otherwise Toronto ConvNet. The schema's BatchNormForm has both."""

    non_finite = NonFinite.KEEPS

    epsilon: float
    decay: float  # Each step keeps this fraction of the running statistics.
    is_standard: bool
    uses_running_statistics: bool = False  # If True, it does so in training too, and none of its parameters changes.

    def describe(self) -> str:
        return "batch norm"

    def declare_parameters(self) -> list[Parameter]:
        shape, learns = (1, 1, 1, self.x.shape.channels), not self.uses_running_statistics
        return [
            Parameter("gamma", shape, learns=learns, follows_plateau=self.is_standard, fill=1),
            Parameter("beta", shape, learns=learns, follows_plateau=self.is_standard),
            Parameter("running_mean", shape, learns=False),
            Parameter("running_variance" if self.is_standard else "running_deviation", shape, learns=False, fill=1),
        ]

    def forward(self, tape: Tape, x: Buffer, y: Buffer) -> Backward:
        gamma, beta, mean, spread = map(tape.store.value, self.parameters.values())
        norm = batch_norm.BatchNorm(gamma, beta, mean, spread, self.epsilon, self.decay, self.is_standard)
        if tape.training and not self.uses_running_statistics:
            return self._by_batch_statistics(tape, x, y, norm)

        def apply(source: Buffer, out: Buffer, norm: batch_norm.BatchNorm) -> Buffer:
            table = batch_norm.table_for(source)
            tape.call([], [table], lambda: batch_norm.inference_table(norm, table))
            return tape.add(Affine(source, table, out))

        def backward(dy: Buffer) -> Buffer:
            zeros = tape.store.device.zeros(beta.shape, beta.dtype, beta.pitch)
            return apply(dy, tape.temporary(dy.shape, dy.dtype), norm._replace(beta=zeros, running_mean=zeros))

        apply(x, y, norm)
        return backward

    def _by_batch_statistics(self, tape: Tape, x: Buffer, y: Buffer, norm: batch_norm.BatchNorm) -> Backward:
        table = batch_norm.table_for(x)
        written = [table, norm.running_mean, norm.running_spread]
        tape.add(
            ChannelStatistics(
                [x], written, ChannelSums(), lambda parts: batch_norm.training_table(x, norm, table, parts)
            )
        )
        tape.add(Affine(x, table, y))

        def backward(dy: Buffer) -> Buffer:
            back_table, scale = batch_norm.table_for(x), 1 / (tape.batch_size if self.is_standard else pixels_of(x))
            gradients = tape.gradient_of(self.parameters["gamma"]), tape.gradient_of(self.parameters["beta"])

            def emit(parts: Buffer | None) -> list[Launch]:
                return batch_norm.backward_table(x, None if parts else dy, table, back_table, gradients, scale, parts)

            tape.add(statistics := ChannelStatistics([dy, x, table], [back_table, *gradients], ChannelSums(x), emit))
            return tape.add(_GradientNode(statistics, tape.temporary(x.shape), scale))

        return backward

    def coefficients(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """Returns each channel's scale and shift at inference."""
        gamma, beta, mean, spread = (weights[p.name].ravel().astype(np.float64) for p in self.parameters.values())
        with np.errstate(divide="ignore", invalid="ignore"):  # The network's results are checked.
            scale = gamma / (np.sqrt(spread + self.epsilon) if self.is_standard else spread)
            return scale, beta - mean * scale

    def to_onnx(self, onnx: OnnxWriter, x: Tensor) -> Tensor:
        gamma, beta, mean, spread = (onnx.array(parameter).ravel() for parameter in self.parameters.values())
        variance, epsilon = (spread, self.epsilon) if self.is_standard else (spread**2, 0.0)
        return onnx.add("BatchNormalization", x, gamma, beta, mean, variance, epsilon=epsilon)


class _GradientNode(Affine):
    """Computes the input's gradient. `statistics` writes its table, and the parameters' gradients times `scale`."""

    def __init__(self, statistics: ChannelStatistics, dx: Buffer, scale: float) -> None:
        dy, x, _ = statistics.inputs
        super().__init__(dy, statistics.outputs[0], dx, x)
        self._statistics, self._scale = statistics, scale

    def merged_into(self, readers: Sequence[Node]) -> Mapping[Node, Node | None]:
        """Joins the backward pass of a widening 1x1 convolution before the batch norm. See `conv_batch_norm`."""
        dy, z, table = self._statistics.inputs
        match readers:
            case [InputReader() as of_filters, InputGradient() as of_input] if self.epilogue == PLAIN:
                forward, filters_scale = of_input.joinable, of_filters.epilogue.scale
            case _:
                return {}
        if not (forward and forward.y is z and dy.dtype is z.dtype and conv_batch_norm.is_faster(forward)):
            return {}
        x, filters, factors = forward.x, forward.filters, conv_batch_norm.Factors.like(forward.filters)
        epilogue = Epilogue(bias=factors.bias).then(of_input.epilogue)
        if not epilogue or of_filters.epilogue != Epilogue(scale=filters_scale):
            return {}
        _, gamma, beta = self._statistics.outputs
        gradients = conv_batch_norm.Gradients(of_filters.outputs[0], gamma, beta, filters_scale, self._scale)

        def measure(parts: Buffer | None) -> list[Launch]:
            return conv_batch_norm.parameter_gradients(x, filters, dy, table, gradients, factors, parts)

        def apply(out: Buffer, fused: Epilogue) -> list[Launch]:
            return conv_batch_norm.input_gradient(x, dy, factors, out, fused)

        statistics = ChannelStatistics([dy, x, table], [*factors, *gradients[:3]], ChannelSums(), measure)
        statistics.needs_products = False
        return {
            self._statistics: statistics,
            of_filters: None,
            of_input: ImageNode([dy, x, factors.of_dy, factors.of_x], of_input.outputs[0], apply, epilogue),
        }
