"""Weights that never change, on a device."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from convnet.formats.pbtxt.precision import Precision
from convnet.ir.parameters import Parameter, ParameterStore
from cudamat.cpu.threads import usable_cores
from cudamat.ops.images import images
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.memory import Buffer, Device


class FixedStore(ParameterStore):
    """Filters are kept only in the type of the activations."""

    is_fixed = True

    def __init__(
        self,
        device: Device,
        parameters: Sequence[Parameter],
        value_of: Callable[[Parameter], np.ndarray],
        precision: Precision,
    ) -> None:
        self.device = device
        self.buffers = {
            p: images(device, p.shape, precision.dtype if p.role == "weight" and not p.is_float32 else FLOAT32)
            for p in parameters
        }
        for buffer in self.buffers.values():
            buffer.memory.allocate()

        def upload(parameter: Parameter) -> None:
            with np.errstate(over="ignore", invalid="ignore"):  # the results are checked
                self.buffers[parameter].upload(value_of(parameter))

        with ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            list(threads.map(upload, sorted(parameters, key=lambda parameter: -parameter.size)))

    def value(self, parameter: Parameter) -> Buffer:
        return self.buffers[parameter]

    def operand(self, parameter: Parameter) -> Buffer:
        return self.buffers[parameter]
