from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Buffer

def kernel(name: str) -> Kernel: ...
def run(
    name: str, shape: tuple[int, int], *arguments: Buffer | float | tuple[int, ...] | None, cost: int = 4
) -> None: ...
