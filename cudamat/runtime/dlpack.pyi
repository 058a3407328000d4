CPU: int
CUDA: int
PINNED: int
MANAGED: int

def capsule_for(
    address: int, shape: tuple[int, int], device: tuple[int, int], owner: object, versioned: bool, copied: bool
) -> object: ...

class Import:
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    is_float32: bool
    is_read_only: bool
    def __init__(self, capsule: object) -> None: ...
