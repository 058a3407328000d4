from cudamat.runtime.kernel import Kernel

KERNELS: tuple[Kernel, ...]
