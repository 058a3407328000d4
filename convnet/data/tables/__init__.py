"""One reader for tables, and what each kind of table means. See docs/tables.md."""
