"""Rules and warnings that involve several keys of a pool."""
