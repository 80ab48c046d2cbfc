"""What the components share."""

from typing import Any

import pulumi

from gpu_fabric import node_image
from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.guest.pool import pool_output
from gpu_fabric.spec import PoolSpec, SpecError

PACKAGE = "gpu-fabric"


class Component(pulumi.ComponentResource):
    def __init__(self, kind: str, name: str, opts: pulumi.ResourceOptions | None) -> None:
        super().__init__(f"{PACKAGE}:index:{kind}", name, None, opts)

    def _finish(self, **outputs: Any) -> None:
        for key, value in outputs.items():
            setattr(self, key, pulumi.Output.from_input(value))
        self.register_outputs({key: getattr(self, key) for key in outputs})


def describe(pool: PoolSpec) -> Object:
    """The `pool` output."""
    try:
        settings = node_image.node_settings(pool)
    except SpecError as error:
        raise pulumi.RunError(str(SpecError(error.problems, f"pool {pool.name}"))) from None
    return pool_output(pool) | ({"nodeImage": settings} if settings else {})
