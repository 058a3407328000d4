from collections.abc import Callable

from cudamat.runtime.work import Work

class Context:
    def __init__(self, handle: int, entry_point: Callable[[str], int], fail: Callable[[int, str], None]) -> None: ...
    def activate(self) -> None: ...

class Function(Work):
    address: int
    def __init__(self, context: Context, handle: int) -> None: ...
