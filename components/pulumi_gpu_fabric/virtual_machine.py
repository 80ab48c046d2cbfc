"""GpuVirtualMachine and kata_pod: what a tenant runs on a pool."""

from collections.abc import Sequence
from typing import Any, TypeVar, Unpack

import pulumi

from gpu_fabric.manifests.common import Object
from gpu_fabric.manifests.guest import vm as manifests
from gpu_fabric.manifests.publishers.dra_classes import DRA_API
from gpu_fabric.spec.base.model import fold
from gpu_fabric.spec.guest.vm import KataPodSpec, VirtualMachineSpec
from pulumi_gpu_fabric import _inputs, _registry, _running, _warnings
from pulumi_gpu_fabric._component import Component
from pulumi_gpu_fabric._objects import KubeObject, joined
from pulumi_gpu_fabric.args import GpuVirtualMachineArgs, KataPodArgs, TolerationArgs

__all__ = ["GpuVirtualMachine", "GpuVirtualMachineArgs", "KataPodArgs", "TolerationArgs", "kata_pod"]

_Guest = TypeVar("_Guest", VirtualMachineSpec, KataPodSpec)

_MACHINE = "virtual-machine"
_METADATA_KEYS = ("name", "namespace", "labels")
# KubeVirt's own finalizer waits for the guest. Foreground deletion would add a wait for the garbage collector.
_ANNOTATIONS = {"pulumi.com/deletionPropagationPolicy": "background"}


class _GuestArguments(_inputs.Arguments[_Guest]):
    """The arguments of a VM or a Kata pod."""

    def prerequisites(self, component: pulumi.Resource | None) -> pulumi.Output[list[KubeObject]]:
        """What this program declares of the guest's pool. Deleting any of it must wait for the guest."""
        name = self.derive(lambda guest: guest.pool.name, only=["pool"])
        return _registry.prerequisites(component, pool=name, later_attachments=True)


class GpuVirtualMachine(Component):
    """A KubeVirt VM with GPUs of a pool, asked for in whichever way that pool offers them."""

    name: pulumi.Output[str]
    """The VM's name in Kubernetes."""
    namespace: pulumi.Output[str]
    """The VM's namespace."""

    def __init__(
        self,
        resource_name: str,
        args: GpuVirtualMachineArgs | None = None,
        opts: pulumi.ResourceOptions | None = None,
        **keywords: Unpack[GpuVirtualMachineArgs],
    ) -> None:
        title = f"GpuVirtualMachine {resource_name!r}"
        given = {key: value for key, value in _inputs.merge(args, keywords, title).items() if value is not None}
        if "name" not in map(fold, given):
            given["name"] = resource_name
        arguments = _GuestArguments(VirtualMachineSpec, given, title)
        super().__init__("GpuVirtualMachine", resource_name, opts)
        arguments.warn(VirtualMachineSpec.warnings, arguments.provisional.accept_warnings, self)

        def field(role: str, key: str, only: Sequence[str] | None = None) -> Any:
            # A name that is unknown, on account of some other argument, would be previewed as a replacement.
            return arguments.derive(
                lambda vm: manifests.virtual_machine_objects(vm, resource_name)[role][key], only=only
            )

        def create(
            role: str, api_version: str, kind: str, metadata: Any, after: Any = None, **content: Any
        ) -> KubeObject:
            own = arguments.derive(lambda vm: vm.annotations, only=["annotations"]) if role == _MACHINE else {}
            annotations = _inputs.apply(own, lambda known: known | _ANNOTATIONS)
            annotated = _inputs.apply(metadata, lambda known: known | {"annotations": annotations})
            fields = {"apiVersion": api_version, "kind": kind, "metadata": annotated, **content}
            child = pulumi.ResourceOptions(parent=self, depends_on=after)
            return KubeObject(f"{resource_name}-{role}", api_version, kind, fields, child)

        def claim_templates(needed: bool) -> list[KubeObject]:
            role, only = "claim-template", (*_METADATA_KEYS, "pool", "gpus", "nvswitches", "audio", "nic_class")
            if not needed:
                return []
            metadata, spec = field(role, "metadata", only), field(role, "spec", only)
            return [create(role, DRA_API, "ResourceClaimTemplate", metadata, spec=spec)]

        def ssh_secrets(needed: bool) -> list[KubeObject]:
            role, only = "ssh-keys", (*_METADATA_KEYS, "ssh_keys")
            if not needed:
                return []
            return [
                create(role, "v1", "Secret", field(role, "metadata", only), stringData=field(role, "stringData", only))
            ]

        # The only resources that an Output decides on. A tenant learns the publisher through a stack reference.
        by_dra = arguments.derive(manifests.uses_claims, only=["pool"])
        templates = _inputs.apply(by_dra, claim_templates)
        secrets = _inputs.apply(arguments.derive(lambda vm: bool(vm.ssh_keys), only=["ssh_keys"]), ssh_secrets)
        metadata = field(_MACHINE, "metadata", _METADATA_KEYS)
        after = joined(arguments.prerequisites(self), joined(templates, secrets))
        machine = create(_MACHINE, "kubevirt.io/v1", "VirtualMachine", metadata, after, spec=field(_MACHINE, "spec"))
        live = machine.metadata
        if arguments.provisional.wait_until_running:
            running = _running.until_running(self, machine, arguments.provisional.timeout_seconds)
            live = pulumi.Output.all(live, running)[0]
        self._finish(
            name=live.apply(lambda known: known["name"]),
            namespace=live.apply(lambda known: known.get("namespace", "default")),
        )


def kata_pod(args: KataPodArgs | None = None, **keywords: Unpack[KataPodArgs]) -> pulumi.Output[Object]:
    """The `spec` of a Kata pod with GPUs of a pool, for a Pod or a workload's template."""
    arguments = _GuestArguments(KataPodSpec, _inputs.merge(args, keywords, "kata_pod"), "kata_pod")

    def spec(pod: KataPodSpec) -> Object:
        _warnings.of_declaration((each.under("kata_pod") for each in pod.warnings()), pod.accept_warnings, None)
        return manifests.kata_pod_spec(pod)

    made = arguments.derive(spec)
    return arguments.prerequisites(None).apply(lambda found: pulumi.Output.all(made, *(each.urn for each in found))[0])
