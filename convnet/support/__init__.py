"""Holds what any program needs: errors, logging, text, atomic files, signals and seeds."""
