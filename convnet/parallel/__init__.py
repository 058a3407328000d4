"""Runs training and extraction in several processes. See docs/parallel.md."""
