"""The commands of Toronto ConvNet, under their own names and flags. See docs/toronto.md."""
