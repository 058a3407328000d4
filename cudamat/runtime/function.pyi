from collections.abc import Callable, Sequence

from cudamat.runtime.work import Work

class Context:
    def __init__(self, handle: int, entry_point: Callable[[str], int], fail: Callable[[int, str], None]) -> None: ...
    def activate(self) -> None: ...

class Function(Work):
    address: int
    def __init__(self, context: Context, handle: int) -> None: ...
    def launch_packed(
        self, blocks: tuple[int, int], threads: int, shared_bytes: int, arguments: Sequence[bytes], stream: int
    ) -> None: ...
