"""Reads tables with one parser, and interprets each kind of table. See docs/tables.md."""
