"""What the Python processes that we start need."""

import os
import sys


def import_path() -> dict[str, str]:
    """The variable with which a child, started with -P, finds the modules that this process does."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
