from collections.abc import Iterable
from typing import NamedTuple

from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Buffer

CONSTANTS: dict[str, dict[str, int]]

class Submatrix(NamedTuple):
    buffer: Buffer
    start: int
    pitch: int
    step: int = 0
    transposed: bool = False

def batched_gemm(
    a: Submatrix, b: Submatrix, c: Submatrix, sizes: tuple[int, int, int], alpha: float, beta: float, count: int = 1
) -> None: ...
def kernel(name: str, *values: int) -> Kernel: ...
def start_random_stream(new_seed: int) -> None: ...
def take_draws(count: int) -> tuple[int, int]: ...
def allow_tf32(enabled: bool) -> bool: ...
def copy_if_overlapping(buffer: Buffer, outputs: Iterable[Buffer]) -> Buffer: ...
