"""Problems that do not stop a run."""

import sys


def warn(problem: str) -> None:
    print(f"warning: {problem}", file=sys.stderr)
