"""Names, records and finds the files of training runs."""
