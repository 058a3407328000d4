"""Reads an ONNX file and its tensors, whose data may be external, in side files."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from convnet.formats.onnx.graph.schema import ModelProto, TensorProto
from convnet.support.errors import ConvnetError, concerning
from convnet.support.text import read_bytes

Proto: TypeAlias = Any  # It stands for any of ONNX's messages.

MAX_FILE_BYTES = 2**31 - 1  # This is protobuf's limit.
MAX_TENSOR_BYTES = 1 << 30  # It limits the tensors that a file computes, not those that it holds.
DEFAULT_DOMAINS = ("", "ai.onnx")
FLOATS = ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")
INTEGERS = ("BOOL", "INT8", "INT16", "INT32", "INT64", "UINT8", "UINT16", "UINT32", "UINT64")
TYPED_FIELDS = {
    **{"FLOAT": "float_data", "DOUBLE": "double_data", "INT64": "int64_data"},
    **dict.fromkeys(("UINT32", "UINT64"), "uint64_data"),
}
AGAIN = "export or download the model again"


def check_size(shape: Sequence[int], itemsize: int) -> None:
    """Refuses a tensor that would take too much memory. Call it before the tensor is made."""
    if math.prod(map(int, shape)) * itemsize > MAX_TENSOR_BYTES:
        raise ConvnetError(f"a tensor of shape {tuple(map(int, shape))} is too large to import; check the model.")


def read_model(path: Path) -> Proto:
    """Returns the model, without the contents of any side file."""
    if os.path.exists(path) and not (path.is_file() and path.stat().st_size <= MAX_FILE_BYTES):
        raise ConvnetError(f"{path} is no ordinary file of under 2 GiB, as an ONNX model is; check the path.")
    data, model = read_bytes(path), ModelProto()
    if data.startswith(b"version https://git-lfs"):
        raise ConvnetError(f"{path} is only a Git LFS pointer; fetch the model with `git lfs pull`.")
    try:
        model.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if not model.graph.output or not opset_of(model):
        raise ConvnetError(f"{path} is not an ONNX model, or is truncated; {AGAIN}.")
    return model


def opset_of(model: Proto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), 0)


def text_of(field: str | bytes) -> str:
    """Returns a string field as text. Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def type_name(code: int) -> str:
    return TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else str(code)


def dtype_of(code: int) -> np.dtype:
    """Returns the NumPy type for an ONNX type. NumPy has no BFLOAT16, so that gives float32."""
    if (name := type_name(code)) not in FLOATS + INTEGERS:
        raise ConvnetError(f"the type {name} is not supported; export the model in float32.")
    return np.dtype(np.float32 if name in ("FLOAT", "BFLOAT16") else name.lower())


def read_tensor(tensor: Proto, model_path: Path) -> np.ndarray:
    with concerning(f"tensor '{text_of(tensor.name)}'"):
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        is_bfloat16 = tensor.data_type == TensorProto.BFLOAT16
        stored = np.dtype("<u2") if is_bfloat16 else dtype.newbyteorder("<")
        try:
            if min(shape, default=0) < 0:
                raise ValueError
            if tensor.data_location == TensorProto.EXTERNAL:
                values = np.frombuffer(_side_bytes(tensor, math.prod(shape) * stored.itemsize, model_path), stored)
            elif tensor.HasField("raw_data"):
                values = np.frombuffer(tensor.raw_data, stored)
            elif tensor.data_type in (TensorProto.FLOAT16, TensorProto.BFLOAT16):  # The field holds their bits.
                values = np.array(tensor.int32_data, "<u2").view(stored)
            else:
                values = np.array(getattr(tensor, TYPED_FIELDS.get(type_name(tensor.data_type), "int32_data")), stored)
            values = values.reshape(shape)
        except (ValueError, OverflowError):
            raise ConvnetError(f"its data do not fit its shape {shape}; {AGAIN}.") from None
    return (values.astype(np.uint32) << 16).view(np.float32) if is_bfloat16 else values


def _side_bytes(tensor: Proto, length: int, model_path: Path) -> np.ndarray:
    keys = {text_of(entry.key): text_of(entry.value) for entry in tensor.external_data}
    offset = int(keys.get("offset", 0))
    if offset < 0 or int(keys.get("length", length)) != length:
        raise ValueError
    path = _side_file(keys.get("location", ""), model_path)
    try:
        if offset + length > (size := path.stat().st_size):
            raise ConvnetError(
                f"it needs bytes {offset:,} to {offset + length:,} of {path}, which has only {size:,}; {AGAIN}."
            )
        return np.fromfile(path, np.uint8, length, offset=offset)
    except OSError as error:
        raise ConvnetError(f"cannot read {path}: {error.strerror}.") from None


def _side_file(location: str, model_path: Path) -> Path:
    """Finds a side file in the model's folder or, if the model is a link as in a hub's cache, in its target's."""
    folders = [Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent]
    outside = f"its side file {location!r} lies outside the model's folder; save the model with its data beside it."
    if "\0" in location or Path(location).anchor or ".." in Path(location).parts:
        raise ConvnetError(outside)
    for folder in folders:
        path = Path(os.path.realpath(folder / location))
        if not path.is_relative_to(folder) and path.parent != folders[1]:
            raise ConvnetError(outside)
        if os.path.isfile(path):
            return path
    raise ConvnetError(f"its side file {location!r} is missing, or is no ordinary file; put it beside the model.")
