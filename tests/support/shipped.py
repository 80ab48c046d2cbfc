"""The cluster that each example and stack file declares."""

import functools
import runpy
from pathlib import Path
from unittest import mock

import yaml

from gpu_fabric.spec import ClusterSpec, load_cluster

ROOT = Path(__file__).parents[2]
IMAGE = "registry.example.com/gpu-fabric:0.1.0"
# These use a pool of another stack. tests/e2e/test_publishing_to_tenants.py runs them.
_TENANTS = ("tenant-vm", "kata-service-vm")

FILES = {f"stack-{path.name.split('.')[1]}": [path] for path in sorted(ROOT.glob("stacks/Pulumi.*.yaml"))} | {
    path.parent.name: [path, *path.parent.glob("__main__.py")]
    for path in sorted(ROOT.glob("examples/*/Pulumi.yaml"))
    if path.parent.name not in _TENANTS
}


@functools.cache
def cluster_of(name):
    path = FILES[name][-1]
    if name.startswith("stack-"):
        return load_cluster(path)
    if path.suffix == ".yaml":
        return ClusterSpec.parse(yaml.safe_load(path.read_text())["resources"]["gpus"]["properties"] | {"image": IMAGE})
    config = mock.Mock(require=lambda key: IMAGE, require_bool=lambda key: False)
    with (
        mock.patch("pulumi_gpu_fabric.GpuPassthroughCluster") as component,
        mock.patch("pulumi_gpu_fabric.GpuVirtualMachine"),
        mock.patch("pulumi.Config", return_value=config),
        mock.patch("pulumi.export"),
    ):
        runpy.run_path(str(path))
    (_, *args), keywords = component.call_args
    return ClusterSpec.parse(dict(*args, **keywords))
