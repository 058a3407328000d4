from collections.abc import Sequence

import numpy as np

SIZE: int
MODIFIED: int
CHANGED: int
INODE: int

def file_statuses(paths: Sequence[str]) -> np.ndarray: ...
