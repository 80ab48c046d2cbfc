"""A tenant's objects, and the pool output that they are made from."""
