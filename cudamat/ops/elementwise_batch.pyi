from cudamat.runtime.kernel import Kernel

KERNEL: Kernel
