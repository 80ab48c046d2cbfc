"""Declarations turned into Kubernetes objects, by pure functions. `cluster.render` gives all of them."""
