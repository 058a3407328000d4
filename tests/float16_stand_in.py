"""Gives the CPU a float16 that rounds and overflows as a GPU's does, so that `auto` can be tested without a GPU.

Like a kernel, each node computes in float32. Its filters and its stored result are rounded by NumPy.
"""

import threading
from unittest import mock

import numpy as np

from convnet.compiler import compile as compiling
from convnet.compiler import passes
from convnet.formats.pbtxt.precision import stated_precision
from convnet.inference import compiler, extraction, precision_choice
from convnet.ir.values import Precision, ValueType
from cudamat.runtime.dtypes import FLOAT16
from cudamat.runtime.launch import HostLaunch

_patching = threading.Lock()


class Rounded(Precision):
    """Is float32 to the compiler, and float16 in messages."""

    def __str__(self):
        return "float16"


def install(monkeypatch):
    """Makes `auto` treat the CPU as a GPU with tensor cores."""

    def inference(network, weights, layers, batches, precision, *rest):
        precision = Rounded() if precision.dtype is FLOAT16 else precision
        return compiler.Inference(network, weights, layers, batches, precision, *rest)

    def stated(device, network):
        return None if network.has_auto_precision else stated_precision(device, network)

    monkeypatch.setattr(compiler, "compile", _compile)
    monkeypatch.setattr(precision_choice, "Inference", inference)
    monkeypatch.setattr(precision_choice, "has_tensor_cores", lambda device, dtype: True)
    for module in (precision_choice, extraction):
        monkeypatch.setattr(module, "stated_precision", stated)


def round_in_place(buffer):
    with np.errstate(over="ignore"):
        buffer.upload(buffer.download().astype(np.float16).astype(np.float32))


def _compile(graph, context, *rest):
    with _patching:
        if not isinstance(context.precision, Rounded):
            return compiling.compile(graph, context, *rest)
        lower_ops, lower_nodes, rounded = compiling._lower, passes.lower, set()

        def recording(*arguments):
            buffers = lower_ops(*arguments)
            rounded.update(buffer for value, buffer in buffers.items() if value.dtype is ValueType.COMPUTE)
            return buffers

        def rounding(nodes):
            launches = []
            for node in nodes:
                launches += lower_nodes([node])
                launches += [HostLaunch(round_in_place, [out], [out]) for out in node.outputs if out in rounded]
            return launches

        for parameter in graph.parameter_uses():
            if parameter.is_operand:
                round_in_place(context.store.operand(parameter))
        with mock.patch.object(compiling, "_lower", recording), mock.patch.object(passes, "lower", rounding):
            return compiling.compile(graph, context, *rest)
