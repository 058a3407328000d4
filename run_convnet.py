#!/usr/bin/env python3
"""Trains a network, as `convnet train` does; or, given PARAMS.h5 and MEANS.h5, runs the ConvNet class once."""

import sys
from pathlib import Path

if __name__ == "__main__":
    if not any(Path(sys.path[0]).glob("cudamat/matrix/cudamatrix.*-*")):  # Unbuilt source must not hide an install.
        sys.path.append(sys.path.pop(0))
    from convnet.cli import script

    sys.exit(script("run_convnet"))
