"""Scores a trained network on labeled data. See docs/guides/evaluation.md."""
