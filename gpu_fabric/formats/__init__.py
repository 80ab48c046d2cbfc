"""YAML, TOML and MIME as text."""
