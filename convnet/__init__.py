"""Trains convolutional networks and extracts their features. The command line, `convnet`, is the public interface."""
