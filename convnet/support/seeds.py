"""Derives independent random streams from a model's single seed."""

import hashlib

import numpy as np


def key_for(seed: int, *purpose: object) -> int:
    """Returns 64 bits that depend only on the arguments, so adding a layer changes no other layer's random numbers."""
    return int.from_bytes(hashlib.sha256(repr((seed, *purpose)).encode()).digest()[:8], "little")


def generator_for(seed: int, *purpose: object) -> np.random.Generator:
    return np.random.default_rng(key_for(seed, *purpose))
