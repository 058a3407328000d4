"""A run as one self-contained HTML page. See docs/reports.md."""
