"""Makes what `convnet init` writes for labeled images: a validation split, a network and its data configs."""
