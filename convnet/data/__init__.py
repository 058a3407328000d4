"""From files to batches: reading rows, choosing their order, and keeping them on the device."""
