from typing import NamedTuple

from cudamat.runtime.kernel import Kernel
from cudamat.runtime.memory import Buffer

class Layout(NamedTuple):
    maps: int
    height: int
    width: int
    run: int

class Settings(NamedTuple):
    size: int
    add_scale: float
    power: float
    min_div: float
    blocked: bool

texture_limit: int

def sample_kernels() -> set[Kernel]: ...
def within_map(x: Buffer, m: Buffer, denominators: Buffer, y: Buffer, layout: Layout, settings: Settings) -> None: ...
def within_map_gradient(
    g: Buffer, denominators: Buffer, m: Buffer, y: Buffer, dx: Buffer, layout: Layout, settings: Settings
) -> None: ...
def across_maps(x: Buffer, m: Buffer, y: Buffer, channels: int, settings: Settings) -> None: ...
def across_maps_gradient(g: Buffer, x: Buffer, m: Buffer, dx: Buffer, channels: int, settings: Settings) -> None: ...
