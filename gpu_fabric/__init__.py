"""Everything in gpu-fabric that needs no Pulumi. A name is public when its package lists it in `__all__`."""

__version__ = "0.1.0"
