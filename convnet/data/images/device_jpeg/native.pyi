from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cudamat.runtime.memory import Buffer
from cudamat.runtime.work import Work

STAGE_COUNT: int

_Pair = tuple[int, int]
_Crop = tuple[tuple[int, int, int, int], tuple[float, float, float, float], _Pair, _Pair, bool]

class Scan:
    address: int
    @property
    def shape(self) -> tuple[int, int, int]: ...  # the width, the height and the EXIF orientation

class Reader:
    def read(self, paths: Iterable[str], out: np.ndarray) -> tuple[list[Scan | None], int]: ...

class Layout:
    def __init__(self, reduction: int, crops: Iterable[_Crop]) -> None: ...

class HostStage(Work):
    def __init__(self, number: int) -> None: ...

class Pass:
    count: int
    nbytes: int
    failure_bytes: int
    def __init__(
        self,
        images: Sequence[tuple[Scan, Layout, int]],
        format: Mapping[str, int],
        staging: np.ndarray,
        plan: Buffer,
        workspace: Buffer,
    ) -> None: ...
    def launch(self, stages: Sequence[Work], stream: int) -> None: ...
    def failures(self) -> list[bool]: ...
