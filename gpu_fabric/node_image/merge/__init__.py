"""Merging our settings into a user's own user data."""
