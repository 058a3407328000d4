"""Other frameworks' networks as ours. Each reader returns an `Imported`."""
