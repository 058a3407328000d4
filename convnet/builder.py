"""Writes model files from Python, for networks too long to type. See docs/guides/models.md."""

from convnet.formats.pbtxt.builder import Builder

__all__ = ["Builder"]
