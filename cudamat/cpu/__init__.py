"""The CPU back end: the loops behind `cudamat.ops`, threaded with OpenMP, on SciPy's BLAS. Internal."""

import importlib

from cudamat.cpu import threads

with threads.brief_spinning():
    importlib.import_module("cudamat.cpu.loops")
