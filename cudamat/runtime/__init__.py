"""Devices, memory, kernel compilation and launching. Internal: it may change between releases."""
