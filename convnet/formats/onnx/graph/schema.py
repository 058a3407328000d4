"""Offers ONNX's messages, from the generated module of the `onnx` package.

That module is loaded alone, because importing the package registers many types with NumPy, which takes over 0.5 s.
"""

import importlib
import importlib.machinery
import importlib.util
from typing import Any


def _generated_module() -> Any:
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = folders and importlib.machinery.PathFinder.find_spec("onnx_ml_pb2", folders)
    if not (spec and spec.loader):
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_MODULE = _generated_module()
AttributeProto, ModelProto, TensorProto = _MODULE.AttributeProto, _MODULE.ModelProto, _MODULE.TensorProto
