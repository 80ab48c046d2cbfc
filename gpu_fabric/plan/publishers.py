"""The traits of each publisher. Code elsewhere asks for a trait, and never for a publisher's name."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from gpu_fabric.spec.publishing import Publisher
from gpu_fabric.spec.resources import DRA_DRIVER, NVIDIA_GPU

# What the agent can tell apart on its node. A "vfio-plugin" is one that no pool can choose, such as KubeVirt's.
SeenAs = Literal["nvidia-device-plugin", "dra", "host-dra", "vfio-plugin"]

# Passthrough plugins name their resources and sockets after the chip, such as GH100.
CHIP = r"(?:G[A-Z]|TU|AD)\d{2,3}"


class Interface(Enum):
    """The Kubernetes API through which GPUs are offered."""

    DEVICE_PLUGIN = auto()
    DRA = auto()


class RunBy(Enum):
    """Who runs a publisher."""

    AGENT = auto()
    DAEMON_SET = auto()  # one that we deploy
    HOST = auto()  # the node's operating system
    USER = auto()  # if anyone does


@dataclass(frozen=True)
class PublisherTraits:
    """What sets one publisher apart from the others."""

    name: Publisher
    title: str  # for messages
    run_by: RunBy
    interface: Interface | None
    daemon_set_prefix: str | None = None
    pod_component: str | None = None  # the component label of that DaemonSet's pods
    seen_as: tuple[SeenAs, ...] = ()  # what the agent may take it for, when it looks for rivals
    fixed_resource: str | None = None  # the extended resource, where the pool has no say in its name

    @property
    def component(self) -> str:
        """`pod_component`, for a publisher that we deploy."""
        assert self.pod_component is not None
        return self.pod_component

    def daemon_set_name(self, pool: str) -> str:
        """The name of its DaemonSet for a pool. Only for one that we deploy."""
        assert self.daemon_set_prefix is not None
        return f"{self.daemon_set_prefix}-{pool}"


# Named, since their manifests exist also while another publisher is chosen.
NVIDIA_PLUGIN = PublisherTraits(
    "nvidia-device-plugin",
    "NVIDIA's device plugin",
    RunBy.DAEMON_SET,
    Interface.DEVICE_PLUGIN,
    daemon_set_prefix="gpu-fabric-plugin",
    pod_component="device-plugin",
    seen_as=("nvidia-device-plugin",),
    fixed_resource=NVIDIA_GPU,
)
# For `containerGpus`. Its pod has another template, which must not roll over the nodes of a former container pool.
SHARE_PLUGIN = replace(NVIDIA_PLUGIN, daemon_set_prefix="gpu-fabric-share")
NVIDIA_DRA = PublisherTraits(
    "dra",
    "NVIDIA's DRA driver",
    RunBy.DAEMON_SET,
    Interface.DRA,
    daemon_set_prefix="gpu-fabric-dra",
    pod_component="dra-driver",
    seen_as=("dra",),
)
OWN_DRA = PublisherTraits("gpu-fabric-dra", "our DRA driver", RunBy.AGENT, Interface.DRA)
_ROWS = (
    PublisherTraits("device-plugin", "our device plugin", RunBy.AGENT, Interface.DEVICE_PLUGIN),
    OWN_DRA,
    NVIDIA_PLUGIN,
    NVIDIA_DRA,
    PublisherTraits(
        "host-device-plugin",
        "the host's own device plugin",
        RunBy.HOST,
        Interface.DEVICE_PLUGIN,
        seen_as=("nvidia-device-plugin",),
        fixed_resource=NVIDIA_GPU,
    ),
    PublisherTraits("host-dra", "the host's own DRA driver", RunBy.HOST, Interface.DRA, seen_as=("dra", "host-dra")),
    PublisherTraits("none", "nobody", RunBy.USER, None),
)
PUBLISHERS: dict[Publisher, PublisherTraits] = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class RivalTraits:
    """What follows when the agent finds another publisher on its node."""

    title: str
    needs_nvidia_driver: bool = True
    how_to_stop: str | None = None  # where stopping its pod is not the way
    plugin_socket: str | None = None  # a pattern for the names of its sockets, if it is a device plugin
    dra_driver: str | None = None


RIVALS: dict[SeenAs, RivalTraits] = {
    "nvidia-device-plugin": RivalTraits(NVIDIA_PLUGIN.title, plugin_socket=r"nvidia(?:\.sock|-gpu|-mig|GPU)"),
    "dra": RivalTraits(NVIDIA_DRA.title, dra_driver=DRA_DRIVER),
    "host-dra": RivalTraits(
        "Bottlerocket's own DRA driver",
        how_to_stop="On Bottlerocket, boot the node with the settings from `gpu-fabric node-image`.",
    ),
    "vfio-plugin": RivalTraits(
        "another passthrough device plugin",
        needs_nvidia_driver=False,
        plugin_socket=rf".*-(?:pgpu|nvswitch|{CHIP}\w*)\.sock",
    ),
}
