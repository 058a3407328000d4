"""Finds images, decodes them on every core, and resizes and crops them, for training and inference alike."""
