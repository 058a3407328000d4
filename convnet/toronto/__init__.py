"""Does the work of Toronto ConvNet's tools, and offers its Python class. See docs/guides/toronto.md."""
