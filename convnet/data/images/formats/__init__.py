"""Reads image files as they are stored: a module for each format that needs more than Pillow does by itself."""
