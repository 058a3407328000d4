"""The kernel library: `.cu` files that NVRTC compiles at run time, and the headers that the CPU shares."""
