from cudamat.runtime.gpu import CudaGpu
from cudamat.runtime.work import Work

class Cublas(Work):
    def __init__(self, gpu: CudaGpu) -> None: ...
