"""One jailed process for each sequence."""
