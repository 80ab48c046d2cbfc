"""The components as a Pulumi package, for programs in other languages."""

import json
import sys
from pathlib import Path

import pulumi
from pulumi import provider

import pulumi_gpu_fabric
from gpu_fabric import __version__
from pulumi_gpu_fabric._component import PACKAGE


class ComponentProvider(provider.Provider):
    def __init__(self) -> None:
        schema = Path(__file__).with_name("schema.json").read_text(encoding="utf-8")
        super().__init__(__version__, schema)
        self._resources = json.loads(schema)["resources"]

    def construct(
        self, name: str, resource_type: str, inputs: pulumi.Inputs, options: pulumi.ResourceOptions | None = None
    ) -> provider.ConstructResult:
        if resource_type not in self._resources:
            known = ", ".join(self._resources)
            raise pulumi.RunError(f"{PACKAGE} {__version__} has no {resource_type}; use one of {known}")
        try:
            component = getattr(pulumi_gpu_fabric, resource_type.rpartition(":")[2])(name, dict(inputs), options)
        except pulumi.RunError as error:
            # Shown without a traceback. The SDK fails to send it if the list is left out.
            raise pulumi.InputPropertiesError(str(error), []) from None
        outputs = {key: getattr(component, key) for key in self._resources[resource_type]["properties"]}
        return provider.ConstructResult(component.urn, outputs)


def serve() -> None:
    provider.main(ComponentProvider(), sys.argv[1:])
