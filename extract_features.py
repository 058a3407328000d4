#!/usr/bin/env python3
"""Extracts features: the same as `convnet extract`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not any(Path(sys.path[0]).glob("cudamat/matrix/cudamatrix.*-*")):  # unbuilt source must not hide an install
        sys.path.append(sys.path.pop(0))
    from convnet.cli import script

    sys.exit(script("extract"))
