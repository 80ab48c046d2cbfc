"""Our share of other projects' objects."""
