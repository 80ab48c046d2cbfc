"""Fabric Manager's settings, and what a node reports about it."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from gpu_fabric.problems import Problem
from gpu_fabric.spec.base.marks import (
    OUTPUT,
    PLAIN,
    RESOLVED,
    UNREAD_OUTPUT,
    UNREAD_TEXT_OUTPUT,
    MaybeOutput,
    OnChange,
)
from gpu_fabric.spec.base.model import CelRule, Model
from gpu_fabric.spec.base.values import Image, ObjectName, PciAddress, Text, WholeNumber

__all__ = [
    "DriverSettings",
    "DriverSource",
    "FabricManagerSettings",
    "FabricMode",
    "FabricStatus",
    "FailureModes",
    "ModuleStatus",
    "PartitionStatus",
]

FabricMode = Literal["full-passthrough", "shared-nvswitch", "vgpu"]
DriverSource = Literal["host", "container", "gpu-operator"]
_FailureMode = Literal["drop-partitions", "disable-switch"]

# In the order of the numbers that fabricmanager.cfg gives them.
MODES: tuple[FabricMode, ...] = ("full-passthrough", "shared-nvswitch", "vgpu")
_FAILURE_MODES = ("drop-partitions", "disable-switch")
_LOG_LEVELS = ("none", "critical", "error", "warning", "info")

_RESERVED_KEYS = {
    "ACCESS_LINK_FAILURE_MODE": "use failureModes.accessLink",
    "DAEMONIZE": "remove it, since whatever starts Fabric Manager relies on its default",
    "FABRIC_MODE": "use mode",
    "FABRIC_MODE_RESTART": "remove it, since it is set only for a start that has partitions to resume",
    "FM_CMD_UNIX_SOCKET_PATH": "remove it, since the agent and the DRA driver expect one socket",
    "LOG_LEVEL": "use logLevel",
    "NVSWITCH_FAILURE_MODE": "use failureModes.nvswitch",
    "STATE_FILE_NAME": "remove it, since that file must outlive a restart but not a reboot",
    "TRUNK_LINK_FAILURE_MODE": "use failureModes.trunkLink",
}
_KEY_PATTERN = "[A-Za-z][A-Za-z0-9_]{0,63}"
_NO_IMAGE = "names no driver image; give version and os, such as 595.91.07 and ubuntu24.04, or image"
_ONLY_FOR_CONTAINER = "applies only to source container; remove it, or change the source"
_CONTAINER_KEYS = ("version", "os", "image", "kernelModuleType")
_DOWNLOAD_KEYS = ("proxy", "noProxy", "secretEnv", "repoConfigMap", "certConfigMap", "hostSubscription")
_ANY_CONTAINER_KEY = " || ".join(f"has(self.{key})" for key in _CONTAINER_KEYS)
_ANY_DOWNLOAD_KEY = " || ".join(f"has(self.{key})" for key in _DOWNLOAD_KEYS)
_NVIDIAS_RHEL_IMAGE = re.compile(r"nvcr\.io/nvidia/driver:[0-9.]+-rhel[0-9.]+")
_NO_PROXY_URL = (
    "is not a proxy's URL without a password; write it like http://proxy.example.com:3128, or put a URL that has a "
    "password in a Secret, as http_proxy and https_proxy, and name that in secretEnv"
)


def _not_a_number(value: object) -> object:
    if isinstance(value, float):  # 580.120 would arrive as 580.12
        raise ValueError('was read as a number, which may have lost a digit; put it in quotes, such as "580.142"')
    return value


def _distinct_keys(config: object) -> object:
    if isinstance(config, Mapping):
        seen: set[str] = set()
        for key in (str(each).strip().upper() for each in config):
            if key in seen:
                raise ValueError(f"repeats the key {key}; keep one of them")
            seen.add(key)
    return config


def _never_quoted(value: object, handler: ValidatorFunctionWrapHandler) -> Any:
    """A refused URL may hold a password, so the error does not repeat it."""
    try:
        return handler(value)
    except ValidationError:
        context = {"error": ValueError(_NO_PROXY_URL)}
        raise ValidationError.from_exception_data(
            "proxy", [{"type": "value_error", "input": None, "ctx": context}]
        ) from None


def _split_at_commas(hosts: object) -> object:
    return [host for host in hosts.split(",") if host.strip()] if isinstance(hosts, str) else hosts


_ProxyUrl = Annotated[
    str,
    Text(r"[hH][tT][tT][pP][sS]?://([-A-Za-z0-9._]+|\[[0-9A-Fa-f:]+\])(:[0-9]{1,5})?/?", 256, _NO_PROXY_URL, str.lower),
    WrapValidator(_never_quoted),
]
_DirectHost = Annotated[
    str, Text(r"[-A-Za-z0-9._:/*]+", 253, "is not a host or a domain; write it like mirror.example.com", str.lower)
]
_DirectHosts = Annotated[tuple[_DirectHost, ...], Field(max_length=64), BeforeValidator(_split_at_commas)]
_Version = Annotated[
    str,
    Text(r"[0-9]{3,4}([.][0-9]{1,3}){1,2}", 16, "is not a driver version; write it in full, such as 595.91.07"),
    BeforeValidator(_not_a_number),
]
_OsTag = Annotated[
    str,
    Text(r"[A-Za-z]+[0-9][-A-Za-z0-9.]*", 64, "is not the end of an image tag; write it like ubuntu24.04", str.lower),
]
_ConfigKey = Annotated[
    str, Text(_KEY_PATTERN, 64, "is not a key of fabricmanager.cfg; write it like LOG_USE_SYSLOG", str.upper)
]
_ConfigValue = Annotated[str, Text(r"[ -~]*", 256, "is not one line of ASCII text; write it as in fabricmanager.cfg")]
_ExtraConfig = Annotated[
    dict[_ConfigKey, _ConfigValue],
    Field(
        max_length=32,
        json_schema_extra={
            "x-kubernetes-validations": [
                {"rule": f"self.all(k, k.matches('^{_KEY_PATTERN}$'))", "message": "has an invalid key"},
                {
                    "rule": f"self.all(k, !k.matches('^(?i)({'|'.join(_RESERVED_KEYS)})$'))",
                    "message": "has a key that gpu-fabric sets itself; use the typed setting, or remove it",
                },
            ]
        },
    ),
    BeforeValidator(_distinct_keys),
]
_ShortText = Annotated[str, Field(max_length=64)]


class DriverSettings(Model):
    """Where NVIDIA's driver and Fabric Manager come from."""

    source: Annotated[DriverSource | None, OnChange.RELEASE, RESOLVED, PLAIN] = None
    """`host`: the node image has them. `container`: gpu-fabric deploys NVIDIA's driver image. `gpu-operator`: the GPU
    Operator does. The default is `container` once an image is named, and otherwise `host`."""
    version: Annotated[_Version | None, OnChange.RELEASE, RESOLVED, MaybeOutput("999.99.99")] = None
    """The driver's full version, such as 595.91.07."""
    os: Annotated[_OsTag | None, OnChange.RELEASE, RESOLVED, MaybeOutput("pending0")] = None
    """The nodes' operating system as NVIDIA's image tags spell it, such as ubuntu24.04."""
    image: Annotated[Image | None, OnChange.RELEASE, RESOLVED, UNREAD_TEXT_OUTPUT] = None
    """The whole image reference, for a mirror. The default is nvcr.io/nvidia/driver:<version>-<os>."""
    kernel_module_type: Annotated[Literal["auto", "open", "proprietary"] | None, OnChange.RELEASE, RESOLVED, OUTPUT] = (
        None
    )
    """Which kernel modules the image builds. The default is `auto`."""
    proxy: Annotated[_ProxyUrl | None, OnChange.LIVE, UNREAD_OUTPUT] = None
    """The HTTP proxy through which the driver's pod downloads the kernel's packages. For one with a password, use
    `secretEnv`."""
    no_proxy: Annotated[_DirectHosts | None, OnChange.LIVE, UNREAD_OUTPUT] = None
    """The hosts and domains that the driver's pod reaches without its proxy."""
    secret_env: Annotated[ObjectName | None, OnChange.LIVE, UNREAD_TEXT_OUTPUT] = None
    """A Secret in gpu-fabric's namespace whose keys become variables of the driver's pod, such as `http_proxy` and
    `https_proxy` with a password."""
    repo_config_map: Annotated[ObjectName | None, OnChange.LIVE, UNREAD_TEXT_OUTPUT] = None
    """A ConfigMap in gpu-fabric's namespace with the apt or dnf repository files of a package mirror. A file replaces
    the image's own of the same name."""
    cert_config_map: Annotated[ObjectName | None, OnChange.LIVE, UNREAD_TEXT_OUTPUT] = None
    """A ConfigMap in gpu-fabric's namespace with further CA certificates in PEM, for the proxy or the mirror."""
    host_subscription: Annotated[bool | None, OnChange.LIVE, OUTPUT] = None
    """Whether the driver's pod uses the node's Red Hat subscription, if it has one. The default is true for NVIDIA's
    RHEL images on nvcr.io, unless `repoConfigMap` is set."""

    cel_rules: ClassVar = (
        CelRule(
            f"!(has(self.source) ? self.source == 'container' : {_ANY_CONTAINER_KEY})"
            " || has(self.image) || (has(self.version) && has(self.os))",
            _NO_IMAGE,
        ),
        CelRule(
            f"!has(self.source) || self.source == 'container' || !({_ANY_CONTAINER_KEY})",
            f"each of {', '.join(_CONTAINER_KEYS)} {_ONLY_FOR_CONTAINER}",
        ),
        CelRule(
            f"(has(self.source) ? self.source == 'container' : {_ANY_CONTAINER_KEY}) || !({_ANY_DOWNLOAD_KEY})",
            f"each of {', '.join(_DOWNLOAD_KEYS)} {_ONLY_FOR_CONTAINER}",
        ),
    )

    @property
    def resolved_source(self) -> DriverSource:
        return self.source or ("container" if self._given(_CONTAINER_KEYS) else "host")

    @property
    def resolved_image(self) -> str:
        return self.image or f"nvcr.io/nvidia/driver:{self.version}-{self.os}"

    @property
    def uses_host_subscription(self) -> bool:
        if self.host_subscription is not None:
            return self.host_subscription
        # Another image may bring its own repositories, and fail on Red Hat's if it cannot reach them.
        return self.repo_config_map is None and bool(_NVIDIAS_RHEL_IMAGE.fullmatch(self.resolved_image))

    def problems(self) -> Iterator[Problem]:
        if self.resolved_source != "container":
            for key, given in self._given((*_CONTAINER_KEYS, *_DOWNLOAD_KEYS)).items():
                yield Problem((key,), _ONLY_FOR_CONTAINER, given)
        elif not (self.image or (self.version and self.os)):
            yield Problem((), _NO_IMAGE, self.to_data())

    def _given(self, keys: tuple[str, ...]) -> dict[str, Any]:
        return {key: given for key, given in self.to_data().items() if key in keys}


class FailureModes(Model):
    """What Fabric Manager does about a fault that it finds as it starts; a later one triggers nothing. With
    `drop-partitions`, which the driver ships with, it gives up what the fault touches. With `disable-switch` it turns
    off the switch and its peer, and carries on with less bandwidth. That has an effect only on HGX A100."""

    access_link: Annotated[_FailureMode | None, OnChange.RELEASE, OUTPUT] = None
    """A link between a GPU and a switch is down."""
    trunk_link: Annotated[_FailureMode | None, OnChange.RELEASE, OUTPUT] = None
    """A link between two baseboards is down. In mode `vgpu`, NVIDIA does not support `disable-switch`."""
    nvswitch: Annotated[_FailureMode | None, OnChange.RELEASE, OUTPUT] = None
    """A switch has failed. In mode `vgpu`, NVIDIA does not support `disable-switch`."""


class FabricManagerSettings(Model):
    """How Fabric Manager (FM) is set up on a pool's nodes."""

    mode: Annotated[FabricMode, OnChange.RELEASE, OUTPUT] = "full-passthrough"
    """`full-passthrough`: one VM gets the whole board and runs FM. `shared-nvswitch`: the host runs FM, and each VM
    gets a partition. `vgpu`: the host runs FM and keeps the GPUs."""
    driver: Annotated[DriverSettings, OnChange.BY_KEY, PLAIN] = Field(default_factory=DriverSettings)
    """Where NVIDIA's driver and FM come from. The default is the node image."""
    failure_modes: Annotated[FailureModes, OnChange.BY_KEY, OUTPUT] = Field(default_factory=FailureModes)
    """What FM does about a link or switch that is faulty when it starts. `disable-switch` acts only on HGX A100."""
    log_level: Annotated[Literal["none", "critical", "error", "warning", "info"] | None, OnChange.RELEASE, OUTPUT] = (
        None
    )
    """How much FM logs. Unset, it is left as the driver ships it."""
    extra_config: Annotated[_ExtraConfig, OnChange.RELEASE, OUTPUT] = Field(default_factory=dict)
    """Further keys of fabricmanager.cfg, such as LOG_USE_SYSLOG: 1."""
    driver_timeout_seconds: Annotated[WholeNumber, OnChange.LIVE, OUTPUT] = Field(default=1200, ge=1, le=86_400)
    """How long a node waits for the driver and FM, before binding and again after it, until it counts as failed."""
    vfio_timeout_seconds: Annotated[WholeNumber, OnChange.LIVE, OUTPUT] = Field(default=60, ge=1, le=86_400)
    """How long a node in shared mode waits for its GPUs to read back as usable on vfio, until it counts as failed."""

    @property
    def driver_source(self) -> DriverSource:
        return self.driver.resolved_source

    @property
    def config(self) -> dict[str, str]:
        """The keys of fabricmanager.cfg that were declared."""
        numbered: dict[str, tuple[tuple[str, ...], str | None]] = {
            "FABRIC_MODE": (MODES, self.mode),
            "ACCESS_LINK_FAILURE_MODE": (_FAILURE_MODES, self.failure_modes.access_link),
            "TRUNK_LINK_FAILURE_MODE": (_FAILURE_MODES, self.failure_modes.trunk_link),
            "NVSWITCH_FAILURE_MODE": (_FAILURE_MODES, self.failure_modes.nvswitch),
            "LOG_LEVEL": (_LOG_LEVELS, self.log_level),
        }
        typed = {key: str(choices.index(choice)) for key, (choices, choice) in numbered.items() if choice}
        return dict(sorted((self.extra_config | typed).items()))

    @property
    def applied(self) -> dict[str, Any]:
        """The resolved settings that cannot change under a running VM. Spelling and timeouts are not part of them."""
        driver = self.driver
        image = [driver.resolved_image, driver.kernel_module_type or "auto"]
        return {
            "config": self.config,
            "source": self.driver_source,
            "image": image if self.driver_source == "container" else None,
        }

    def problems(self) -> Iterator[Problem]:
        for key, given in self.extra_config.items():
            if key in _RESERVED_KEYS:
                yield Problem(("extraConfig", key), f"is set by gpu-fabric; {_RESERVED_KEYS[key]}", given)


class ModuleStatus(Model):
    """One entry of the module map."""

    id: WholeNumber
    """The GPU's slot on the baseboard, counted from 1."""
    address: PciAddress
    """The GPU's PCI address."""


class PartitionStatus(Model):
    """One partition of Fabric Manager's table."""

    id: WholeNumber
    """Fabric Manager's ID for it."""
    modules: tuple[WholeNumber, ...] = Field(default=(), max_length=16)
    """The module IDs of its GPUs."""
    addresses: tuple[PciAddress, ...] = Field(default=(), max_length=16)
    """The PCI addresses of its GPUs, sorted."""
    active: bool = False
    """Whether its GPUs are joined by NVLink now."""


class FabricStatus(Model):
    """The driver and Fabric Manager on a node, as read back from them."""

    mode: FabricMode | None = None
    """The mode that Fabric Manager really runs in. Unset while it does not run."""
    driver_version: _ShortText | None = None
    """The version of the loaded kernel driver."""
    fabric_manager_version: _ShortText | None = None
    """The version of the installed Fabric Manager."""
    modules: tuple[ModuleStatus, ...] = Field(default=(), max_length=16)
    """The module map, by ID."""
    partitions: tuple[PartitionStatus, ...] = Field(default=(), max_length=64)
    """The partitions that Fabric Manager offers, by ID."""
