"""The installation on an API server that, like GKE's, keeps the critical priority classes to those with a quota."""

import json

import pytest

from gpu_fabric.kube.api import ApiError
from gpu_fabric.lab.control_plane import running_control_plane
from gpu_fabric.lab.processes import wait_for
from gpu_fabric.manifests.cluster import render, stage
from gpu_fabric.manifests.installation import access
from gpu_fabric.manifests.installation import objects as installation
from gpu_fabric.spec import ClusterSpec, names
from tests.spec.declarations import DRA

pytestmark = pytest.mark.lab

DRIVER = {"fabricManager": {"driver": {"image": "driver:1"}}}
POOLS = [{"name": "a", **DRA, **DRIVER}, {"name": "b", "workload": "container"}]
CLUSTER = ClusterSpec.parse({"image": "i", "pools": [each | {"nodeSelector": {"a": each["name"]}} for each in POOLS]})
OWNER = """GpuPassthroughCluster "it's" in stack a/b"""


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    classes = ["system-node-critical", "system-cluster-critical"]
    limited = {"resource": "pods", "matchScopes": [{"scopeName": "PriorityClass", "operator": "In", "values": classes}]}
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    quota = version | {"kind": "ResourceQuotaConfiguration", "limitedResources": [limited]}
    plugins = [{"name": "ResourceQuota", "configuration": quota}]
    file = tmp_path_factory.mktemp("admission") / "config.json"
    file.write_text(json.dumps(version | {"kind": "AdmissionConfiguration", "plugins": plugins}))
    with running_control_plane(api_flags=[f"--admission-control-config-file={file}"]) as plane:
        plane.api.create(namespace_of(OWNER))
        yield plane.api


def namespace_of(owner):
    namespace = installation.foundation_objects(CLUSTER)["namespace"]
    namespace["metadata"]["annotations"] = {access.owner_key(owner): owner}
    return namespace


def answer(api, obj):
    """What the API server says to a create that is only tried."""
    try:
        api.create(obj, dry_run=True)
    except ApiError as error:
        return f"{error.code} {error}"
    return "admitted"


def test_every_pod_of_ours_is_refused_without_the_quota_and_admitted_with_it(api):
    objects = render(CLUSTER)
    workloads = [obj for obj in objects if obj["kind"] in ("DaemonSet", "Deployment")]
    metadata = {"name": "pod", "namespace": names.DEFAULT_NAMESPACE}
    pods = [{"apiVersion": "v1", "kind": "Pod", **obj["spec"]["template"], "metadata": metadata} for obj in workloads]
    assert len(pods) == 5
    for account in (obj for obj in objects if obj["kind"] == "ServiceAccount"):
        api.create(account)
    for pod in pods:
        wait_for(lambda pod=pod: "insufficient quota to match these scopes" in answer(api, pod), "the refusal", 30)

    (quota,) = (obj for obj in objects if obj["kind"] == "ResourceQuota")
    assert stage(quota) < min(map(stage, workloads))
    assert api.apply(quota)["spec"] == quota["spec"]  # as written, or every refresh would show a change
    wait_for(lambda: "quota" not in answer(api, pods[0]), "the quota to count", 30)
    assert {answer(api, pod) for pod in pods} == {"admitted"}


def test_a_second_owner_that_creates_the_namespace_gets_our_advice(api):
    """Pulumi's provider creates from 4.29 on. The older ones apply, which tests/e2e/test_failures.py covers."""
    for obj in access.single_installation(CLUSTER, OWNER).values():
        api.create(obj)
    wait_for(lambda: f"already installed by {OWNER}" in answer(api, namespace_of("another")), "the policy", 30)
    assert answer(api, namespace_of("another")).startswith("422")  # the provider hides a 403 from a preview
    assert "already exists" in answer(api, namespace_of(OWNER))  # so the owner may make a lost namespace again
