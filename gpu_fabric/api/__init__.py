"""Our four kinds as types, the views of what we read from a cluster, and the catalogue of reasons."""
