"""Parses the subcommands' arguments, calls the library, and prints the results.

Each subcommand's module has `run(arguments)`, which returns the exit status.
"""
