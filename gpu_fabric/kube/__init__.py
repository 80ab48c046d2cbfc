"""Talking to the API server in plain dictionaries: requests, cached watches, leader election and events."""
