"""Reads segmentation masks, and pairs them with their images. See docs/guides/segmentation.md."""
