"""Holds the kernels that NVRTC compiles at run time, and the headers that the CPU shares, in a folder per family."""
