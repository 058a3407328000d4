"""Trains convolutional networks and extracts their features. The `convnet` command and `convnet.builder` are public."""
