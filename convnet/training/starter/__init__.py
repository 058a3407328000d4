"""What `convnet init` makes of labelled photos: what they are like, a split, a network and its data configs."""
