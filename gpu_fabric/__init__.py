"""Everything in gpu-fabric that needs no Pulumi. A name is public when its package lists it in `__all__`."""

import sys

from gpu_fabric.compat.moved import Finder

__version__ = "0.1.0"

sys.meta_path.append(Finder())
