#!/usr/bin/env python3
"""Trains a network: the same as `convnet train`."""

import sys

from convnet.cli import script

if __name__ == "__main__":
    sys.exit(script("train"))
