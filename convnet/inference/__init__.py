"""Runs trained networks: compiled for fixed weights, on arrays or images."""
