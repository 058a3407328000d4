"""Feeds a dataset to a device, which holds all of its rows or streams them in chunks."""
