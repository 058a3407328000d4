"""Has moved to `convnet.tables.file_lists`."""

from convnet.tables.file_lists import read_paths

__all__ = ["read_paths"]
