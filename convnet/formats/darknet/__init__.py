"""Imports Darknet classifiers."""
