"""Removes augmentation and shuffling from a data config."""

import copy

from convnet.formats.pbtxt import schema

DATASET_FIELDS = (
    *("chunk_size", "max_reuse_count", "randomize_cpu", "randomize_gpu", "random_access_chunk_size", "multiplicity"),
    *schema.MIXING_FIELDS,
)
STREAM_FIELDS = (
    *("can_translate", "can_flip", "jitter_raw_image", "random_resized_crop"),
    *("pca_noise_stddev", "min_crop_area", "random_rotate_max_angle", "min_scale"),
    *schema.SAMPLE_AUGMENTATION,
)


def without_augmentation(config: schema.DatasetConfig, batch_size: int) -> schema.DatasetConfig:
    """Returns a copy that gives each sample once, in order, and as its center crop."""
    plain = copy.deepcopy(config)
    plain.batch_size = batch_size
    schema.clear(plain, *DATASET_FIELDS)
    for stream in plain.data_config:
        schema.clear(stream, *STREAM_FIELDS)
    return plain
