"""Holds the internal CPU back end: the loops behind `cudamat.ops`, which use OpenMP and SciPy's BLAS."""

import importlib

from cudamat.cpu import threads

with threads.brief_spinning():
    importlib.import_module("cudamat.cpu.loops")
