"""Imports and exports ONNX models.

`model.py` runs the importer's stages in this order:

- `graph` reads the file into a flat, sorted list of nodes.
- `folding` evaluates the nodes that need no data.
- `patterns` rewrites decomposed ops. A new activation or norm is one more formula in `formulas.py`.
- `operators` converts each node to layers. `table.py` lists the converters, and `batch_axis.py` says which axes each
  one works across.
- `tensors` maps a tensor of any rank to a layer. A `View` carries reshapes, transposes and slices until an op needs
  them, so that a chain of them usually becomes one op.

To add an operator, write a converter, which takes the `Views` and a `Node`, and returns a `View` of one sample. List it
in the table at the end of its family's module, and add a case to tests/importers/test_onnx_converters.py.
"""
