#!/usr/bin/env python3
"""Extracts features: the same as `convnet extract`."""

import sys

from convnet.cli import script

if __name__ == "__main__":
    sys.exit(script("extract"))
