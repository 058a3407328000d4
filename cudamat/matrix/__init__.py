"""Implements `CUDAMatrix` and its functions, as checks over `cudamat.ops.matrices`. Import them from `cudamat`."""
