"""Scores a trained network on labeled data. See docs/evaluation.md."""
