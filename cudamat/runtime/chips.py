"""Describes GPU models, as far as choosing and compiling kernels depends on them."""

from enum import Enum
from typing import NamedTuple

from cudamat.runtime.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

OLDEST_CAPABILITY = 75


class Tier(Enum):
    """Lists the instruction sets that a convolution can multiply with."""

    WGMMA = "wgmma"
    MMA = "mma"
    FMA = "fma"


class Chip(NamedTuple):
    name: str
    capability: int  # 90 stands for compute capability 9.0.
    multiprocessors: int
    shared_bytes: int  # The maximum shared memory of one block.

    @property
    def architecture(self) -> str:
        return "sm_90a" if self.capability == 90 else f"sm_{self.capability}"

    @property
    def tiers(self) -> list[Tier]:
        """Returns the tiers that the chip can run, fastest first."""
        return [Tier.WGMMA] * (self.capability == 90) + [Tier.MMA, Tier.FMA]

    @property
    def tensor_core_dtypes(self) -> tuple[DType, ...]:
        """Returns the operand types that its tensor cores take. They round float32 to TF32."""
        return (FLOAT16, BFLOAT16, FLOAT32) if self.capability >= 80 else (FLOAT16,)

    @property
    def has_async_copies(self) -> bool:
        """Returns whether it can copy to shared memory in the background, by cp.async."""
        return self.capability >= 80


KNOWN_CHIPS = {
    chip.architecture: chip
    for chip in [
        Chip("T4", 75, 40, 64 << 10),
        Chip("A100", 80, 108, 163 << 10),
        Chip("H100", 90, 132, 227 << 10),
        Chip("RTX 5090", 120, 170, 99 << 10),
    ]
}
