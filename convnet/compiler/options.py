"""How a network is compiled. These choices change results by rounding alone."""

from argparse import Namespace
from typing import NamedTuple


class Options(NamedTuple):
    """`deterministic` picks tiles without timing them, so that every run on one model of GPU adds in the same order."""

    fuse: bool = True
    deterministic: bool = False

    @classmethod
    def from_flags(cls, arguments: Namespace) -> "Options":
        return cls(fuse=not arguments.no_fuse, deterministic=arguments.deterministic)


USUAL = Options()
