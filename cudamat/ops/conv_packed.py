"""Convolution on the CPU with filters that never change."""

from cudamat.cpu import loops
from cudamat.ops.epilogue import Epilogue
from cudamat.ops.images import Window
from cudamat.runtime.launch import HostLaunch, Launch
from cudamat.runtime.memory import Buffer


def forward(x: Buffer, filters: Buffer, y: Buffer, window: Window, epilogue: Epilogue) -> list[Launch]:
    return [HostLaunch(loops.conv_forward, (x, filters, y, window, epilogue), [y])]
