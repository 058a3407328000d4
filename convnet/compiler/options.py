"""Holds the choices of how a network is compiled. They change results by rounding alone."""

from typing import NamedTuple


class Options(NamedTuple):
    fuse: bool = True
    deterministic: bool = False  # If True, tiles are not timed, so every run on one model of GPU adds in one order.


DEFAULT_OPTIONS = Options()
