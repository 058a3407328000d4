from cudamat.runtime.function import Context

class Cublas:
    def __init__(self, context: Context) -> None: ...
