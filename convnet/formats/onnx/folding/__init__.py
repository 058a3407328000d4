"""Evaluates the nodes that do not depend on the data."""
