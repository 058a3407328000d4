"""Connects rows of any type to the layers that they feed: sequences, crops, normalization and checks."""
