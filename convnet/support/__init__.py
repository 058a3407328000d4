"""Holds general utilities: errors, logging, text, atomic files, signals and seeds."""
