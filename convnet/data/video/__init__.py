"""Reads rows from the frames of videos."""
