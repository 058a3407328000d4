#!/usr/bin/env python3
"""Trains a network, as `convnet train` does; or, given PARAMS.h5 and MEANS.h5, runs the ConvNet class once."""

import sys

from convnet.cli import script

if __name__ == "__main__":
    sys.exit(script("run_convnet"))
