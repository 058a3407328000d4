"""The CPU back end: the loops behind `cudamat.ops`, threaded with OpenMP, on SciPy's BLAS. Internal."""
