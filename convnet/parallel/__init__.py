"""Runs training and extraction in several processes. See docs/guides/parallel.md."""
