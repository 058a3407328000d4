"""Parses the subcommands' arguments, calls the library, and prints the results.

Each subcommand's module has `run(arguments)`, which returns the exit status, or None for 0.
"""

from convnet.cli.dispatch import main, script, tools

__all__ = ["main", "script", "tools"]
