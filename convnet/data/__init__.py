"""Turns files into batches.

`images`, `tables`, `hdf5`, `video` and `text` each read one kind of source as rows. `streams` connects rows to layers,
and a `Dataset` holds the streams of one data config. `order` decides the rows of each step, and `device` feeds them to
a device.
"""
