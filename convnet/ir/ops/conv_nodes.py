"""Defines the nodes of a convolution's three passes, and the work before them that they can take over."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from convnet.ir.nodes import ImageNode, Node
from cudamat.ops import conv
from cudamat.ops.conv_gemm import Mode, Pass, Prologue, Shortcut
from cudamat.ops.epilogue import Epilogue, pointwise
from cudamat.ops.images import images
from cudamat.runtime.launch import Launch, buffers_in
from cudamat.runtime.memory import Buffer


class Passes(NamedTuple):
    """Holds a function for each pass, which takes two operands, the output, a window and an epilogue."""

    forward: Callable[..., list[Launch]]
    input_gradient: Callable[..., list[Launch]]
    weight_gradient: Callable[..., list[Launch]]
    can_fuse: bool = False  # If True, they also take the `prologue` and the `shortcut` of `cudamat.ops.conv`.


class InputReader(ImageNode):
    """Stands for the forward pass or the weight gradient."""

    def __init__(self, passes: Passes, job: Pass) -> None:
        is_forward = job.mode is Mode.FORWARD
        super().__init__([job.x, None if is_forward else job.y], job.out, self._launch, job.epilogue)
        self._job, self._can_fuse = job, passes.can_fuse
        self._pass = passes.forward if is_forward else passes.weight_gradient
        self._shortcut_bias: Buffer | None = None

    def _launch(self, out: Buffer, epilogue: Epilogue) -> list[Launch]:
        job, launches, bias = self._job, [], self._shortcut_bias
        if bias and epilogue.bias:  # The weights are fixed, so this sum runs once.
            total = images(bias.device, bias.shape, bias.dtype)
            launches, bias = pointwise(bias, total, Epilogue(addend=epilogue.bias)), total
        other = job.filters if job.mode is Mode.FORWARD else job.y
        return launches + self._pass(job.x, other, out, job.window, epilogue._replace(bias=bias or epilogue.bias))

    def can_recompute(self, buffer: Buffer, prologue: Prologue) -> bool:
        is_input = self._can_fuse and buffer is self._job.x
        return is_input and conv.can_apply_prologue(self._job._replace(prologue=prologue))

    def recompute(self, buffer: Buffer, prologue: Prologue, source: Buffer) -> None:
        self._job = self._job._replace(x=source, prologue=prologue)
        self.inputs = [source, *self.inputs[1:], *buffers_in(prologue)]
        self._pass = functools.partial(self._pass, prologue=prologue)

    def absorb_earlier(self, earlier: Node) -> bool:
        """Joins the convolution whose result this one adds, as in a residual block with a projection, at inference."""
        own = self.epilogue
        if not (isinstance(earlier, InputReader) and own.addend is earlier.outputs[0] and self._job.has_fixed_filters):
            return False
        bias = earlier.epilogue.bias
        is_plain_sum = own.scale == 1 and not own.multiplier and earlier.epilogue == Epilogue(bias=bias)
        have_like_biases = not (bias and own.bias) or bias.shape == own.bias.shape
        are_free = all(node._can_fuse and not node._job.shortcut for node in (self, earlier))
        if not (is_plain_sum and have_like_biases and are_free and self._job.y.shape == earlier._job.y.shape):
            return False
        for main, other in ((self._job, earlier._job), (earlier._job, self._job)):
            job = main._replace(shortcut=Shortcut(other.x, other.filters))
            if other.window.is_pointwise and conv.can_add_shortcut(job):
                self._job, self.inputs, self._shortcut_bias = job, [job.x, other.x], bias
                self._pass = functools.partial(self._pass, shortcut=job.shortcut)
                self.epilogue = own._replace(addend=None)
                return True
        return False


class InputGradient(ImageNode):
    """Stands for the input gradient. `joinable` is the forward pass, if a batch norm's gradient may be joined to it."""

    def __init__(self, passes: Passes, job: Pass, joinable: Pass | None) -> None:
        def emit(out: Buffer, epilogue: Epilogue) -> list[Launch]:
            return passes.input_gradient(job.y, job.filters, out, job.window, epilogue)

        super().__init__([job.y], job.x, emit)
        self.joinable = joinable if passes.can_fuse else None
