"""Manages devices and memory, and compiles and launches kernels. It is internal, and may change between releases."""
