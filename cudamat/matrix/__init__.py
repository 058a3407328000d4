"""`CUDAMatrix` and its functions: the checks of the cudamat API, over `cudamat.ops.matrices`. Import from `cudamat`."""
