#!/usr/bin/env python3
"""Extracts features, as `convnet extract` does."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not any(Path(sys.path[0]).glob("cudamat/matrix/cudamatrix.*-*")):  # Unbuilt source must not hide an install.
        sys.path.append(sys.path.pop(0))
    from convnet.cli import script

    sys.exit(script("extract"))
