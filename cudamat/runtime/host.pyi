from cudamat.runtime.memory import Device

class Cpu(Device):
    def __init__(self) -> None: ...
