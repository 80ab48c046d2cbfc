"""From a snapshot to the writes that it needs. Nothing here talks to the API server."""
