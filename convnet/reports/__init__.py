"""Describes networks and runs, as summaries and as self-contained HTML pages. See docs/reports.md."""
