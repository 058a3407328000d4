"""Reads tables with one parser, and interprets each kind of table. See docs/guides/tables.md."""
