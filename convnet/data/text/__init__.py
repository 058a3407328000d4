"""Reads rows of characters from text files."""
