"""Runs the test cases that the `onnx` package has for single operators, and counts right results and refusals.

A case runs in three ways. In the first, its first input is a batch and the others are initializers. Most cases have no
batch axis, so in the other two the tensors are the only sample of a file with a batch of one: once with the first float
input as data, and once with all of them. A case is `right` if one way gives the expected outputs, and `wrong` if any
gives other values or an unexpected exception.
"""

import argparse
import json
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import convnet

TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}  # We compute in float32 what these cases round to 16 bits.


def as_array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ("float64", "float32", *TOLERANCES) and value.size > 0


def as_network(case: Any, inputs: Sequence[np.ndarray], data: Sequence[int]) -> Any:
    """Returns a model whose one input holds the inputs at the positions `data`. With none, the first stays as it is."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, start = model.graph, 0
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)

    def constant(name: str, values: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.asarray(values, getattr(values, "dtype", np.int64)), name))
        return name

    for index, (declared, values) in enumerate(zip(graph.input, inputs, strict=True)):
        if index not in data:
            if index or data:
                constant(declared.name, values)
            continue
        name, indices = f"{declared.name}/flat", np.arange(start, start := start + values.size)
        graph.node.append(helper.make_node("Gather", ["sample", constant(f"{name}/at", indices)], [name], axis=1))
        graph.node.append(helper.make_node("Reshape", [name, constant(f"{name}/to", values.shape)], [declared.name]))
    del graph.input[0 if data else 1 :]
    if data:
        graph.input.append(helper.make_tensor_value_info("sample", TensorProto.FLOAT, [1, start]))
    if not opset:
        model.opset_import.append(helper.make_opsetid("", 13))
    return model


def attempt(case: Any, data: Sequence[int], path: Path, device: str | None) -> str:
    """Returns "right", or "wrong: " or "refused: " and the reason."""
    inputs, expected = ([*map(as_array, values)] for values in case.data_sets[0])
    onnx.save(as_network(case, inputs, data), path)
    names = [output.name for output in case.model.graph.output]
    x = np.concatenate([inputs[index].astype(np.float32).ravel() for index in data])[None] if data else inputs[0]
    try:
        results = convnet.load(path, device=device, precision="float32").features(x.astype(np.float32), names)
    except convnet.ConvnetError as error:
        return f"refused: {error}".replace(f"{path}: ", "")
    except Exception as error:
        return f"wrong: {error!r}"
    for name, values in zip(names, expected, strict=True):
        tolerance = max(TOLERANCES.get(own.dtype.name, 0) for own in (values, *inputs))
        result, values = results[name], np.atleast_1d(values).astype(np.float32)
        if result.shape != values.shape:
            return f"wrong: '{name}' has the shape {result.shape}, not {values.shape}"
        if not np.allclose(result, values, max(case.rtol, tolerance), max(1e-5, tolerance) * np.abs(values).max()):
            return f"wrong: '{name}' is off by {np.abs(result - values).max():g}"
    return "right"


def verdict(case: Any, path: Path, device: str | None) -> str:
    inputs = [*map(as_array, case.data_sets[0][0])]
    floats = tuple(index for index, values in enumerate(inputs) if is_float(values))
    if not floats or not all(isinstance(values, np.ndarray) for values in inputs):
        return "inapplicable: it has no float input, or an input that is no tensor"
    ways = [floats[:1], floats, *([] if floats[0] else [()])]
    verdicts = [attempt(case, data, path, device) for data in dict.fromkeys(ways)]
    return min(verdicts, key=lambda own: ["wrong", "right", "refused"].index(own.partition(":")[0]))


def run_cases(operators: Sequence[str], device: str | None) -> Iterator[tuple[str, str, str]]:
    """Yields the operator, the name and the verdict of each case. An operator's expanded form counts separately."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    kinds = {case.name: case.model.graph.node[-1].op_type for case in cases}
    with tempfile.TemporaryDirectory() as folder:
        for case in cases:
            name, is_expanded, _ = case.name.partition("_expanded")
            if (kind := kinds.get(name, kinds[case.name])) in operators or not operators:
                yield (
                    kind + " (expanded)" * bool(is_expanded),
                    case.name,
                    verdict(case, Path(folder, "case.onnx"), device),
                )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", metavar="OPERATOR", help="such as Conv; by default all")
    parser.add_argument("--device", help="cpu, cuda or cuda:N")
    parser.add_argument("--verbose", action="store_true", help="print the reason for each refusal")
    arguments = parser.parse_args()
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for kind, name, result in run_cases(arguments.operators, arguments.device):
        counts[kind][result.partition(":")[0]] += 1
        if result.startswith("wrong") or (arguments.verbose and result.startswith("refused")):
            print(f"{name}: {result}", file=sys.stderr)
    total = sum(counts.values(), Counter())
    for kind, own in [*sorted(counts.items()), ("all", total)]:
        print(json.dumps({"operator": kind, **own}))
    return 1 if total["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
