"""Declarations turned into Kubernetes objects, by pure functions."""
