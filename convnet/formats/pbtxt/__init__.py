"""The schema, and the reading of files written in it."""
