"""Has moved to `convnet.tables.numbers`."""

from convnet.tables.numbers import read_numbers, read_table

__all__ = ["read_numbers", "read_table"]
