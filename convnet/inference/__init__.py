"""Runs trained networks on arrays or images, compiled for fixed weights."""
