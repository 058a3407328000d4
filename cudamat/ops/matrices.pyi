from cudamat.runtime.kernel import Kernel

CONSTANTS: dict[str, dict[str, int]]

def kernel(name: str, *values: int) -> Kernel: ...
