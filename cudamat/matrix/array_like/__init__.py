"""Makes a matrix behave as a two-dimensional float32 NumPy array does. See docs/cudamat/numpy.md."""
