"""Reads segmentation masks, and pairs them with their images. See docs/guides/segmentation.md."""

from convnet.data.masks.config import mask_classes, mask_dataset
from convnet.data.masks.listing import find_pairs, holds_masks

__all__ = ["find_pairs", "holds_masks", "mask_classes", "mask_dataset"]
