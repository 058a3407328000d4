"""Reads rows from HDF5 datasets."""
