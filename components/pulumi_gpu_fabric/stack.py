"""A whole Pulumi program that takes its arguments from the stack's configuration."""

import contextlib
import json
from typing import Any

import pulumi
from pulumi.runtime import config

from gpu_fabric.problems import KeyPath, SpecError
from gpu_fabric.spec import ClusterSpec
from gpu_fabric.spec.base.marks import must_be_plain
from gpu_fabric.spec.files import stack_keys
from pulumi_gpu_fabric.cluster import GpuPassthroughCluster

__all__ = ["run"]


def run() -> GpuPassthroughCluster:
    """Declare a GpuPassthroughCluster named `gpus`, and export its outputs. Every key of the project is an argument."""
    texts = config.get_config_env() | config.CONFIG.get()
    try:
        keys = stack_keys(texts, pulumi.get_project())
    except SpecError as error:
        raise pulumi.RunError(str(SpecError(error.problems, f"stack {pulumi.get_stack()}"))) from None
    arguments: Any = {}
    for name, key in keys.items():
        value = _structured(texts[key])
        arguments[name] = _secret(value, (name,)) if config.is_config_secret(key) else value
    cluster = GpuPassthroughCluster("gpus", arguments)
    for output in ("namespace", "pools", "status"):
        pulumi.export(output, getattr(cluster, output))
    return cluster


def _structured(text: str) -> object:
    if text.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(text)
    return text or None


def _secret(value: object, path: KeyPath) -> object:
    """`value` with everything secret that can be, since Pulumi says only that a key holds a secret somewhere."""
    if isinstance(value, dict):
        return {key: _secret(item, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_secret(item, (*path, index)) for index, item in enumerate(value)]
    return value if must_be_plain(ClusterSpec, path) else pulumi.Output.secret(value)
