"""Reads and writes the files that hold networks, weights and runs."""
