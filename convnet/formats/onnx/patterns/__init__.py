"""Recognizes the ops that exporters decompose into several nodes."""
