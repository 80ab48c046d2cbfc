"""Typed, frozen views of the objects that we read from a cluster. Each is made once, when its object arrives.

Nothing is validated: the API server has done that, and a view must be cheap. An unset field reads as empty.
"""
