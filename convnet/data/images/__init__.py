"""Images, for extraction and training alike: finding them, decoding them on every core, and cutting them to size."""
