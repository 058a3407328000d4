"""Decodes, crops and resizes baseline JPEG files on the device, to the bytes that the CPU's decoders give."""
