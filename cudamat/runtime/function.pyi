from collections.abc import Callable

class Context:
    stream: int
    def __init__(
        self, handle: int, stream: int, entry_point: Callable[[str], int], fail: Callable[[int, str], None]
    ) -> None: ...
    def activate(self) -> None: ...

class Function:
    address: int
    def __init__(self, context: Context, handle: int) -> None: ...
