"""Describes networks and runs, as summaries and as self-contained HTML pages. See docs/guides/reports.md."""
