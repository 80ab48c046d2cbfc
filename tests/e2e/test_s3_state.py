"""The `ci` stack as docs/how-to/gitops.md sets it up, with moto's server as S3 and KMS; and the node-image examples."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import boto3
import pytest

from gpu_fabric import node_image
from gpu_fabric.kube import kinds
from gpu_fabric.lab import pulumi_cli
from gpu_fabric.spec import load_cluster, names
from tests.e2e.stacks import node_status
from tests.node_image import moto_server

pytestmark = pytest.mark.lab

REPOSITORY = Path(__file__).parents[2]
SECRET_IMAGE = "registry.example.com/not-in-the-bucket:0.1.0"


def pulumi_in(lab, folder, more):
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    environment = inherited | pulumi_cli.environment(lab.plane) | lab.plane.processes.marker | more
    environment = {key: value for key, value in environment.items() if value is not None}

    def pulumi(*arguments):
        command = ["pulumi", *arguments, "--non-interactive"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return pulumi


@pytest.fixture
def aws():
    with moto_server.running() as environment:
        session = boto3.Session("testing", "testing", region_name="us-east-1")
        s3, kms = (session.client(name, endpoint_url=environment["AWS_ENDPOINT_URL"]) for name in ("s3", "kms"))
        s3.create_bucket(Bucket="state")
        kms.create_alias(AliasName="alias/state", TargetKeyId=kms.create_key()["KeyMetadata"]["KeyId"])
        yield environment, s3


def test_up_and_destroy_with_state_in_s3_and_secrets_under_kms(lab, aws, tmp_path):
    environment, s3 = aws
    shutil.copy(REPOSITORY / "Pulumi.yaml", tmp_path)
    shutil.copytree(REPOSITORY / "stacks", tmp_path / "stacks")
    backend = {"PULUMI_BACKEND_URL": "s3://state?region=us-east-1&awssdk=v2", "PULUMI_CONFIG_PASSPHRASE": None}
    pulumi = pulumi_in(lab, tmp_path, environment | backend)
    pulumi("stack", "init", "ci", "--secrets-provider", "awskms://alias/state?region=us-east-1&awssdk=v2")
    pulumi("config", "set", "--secret", "image", SECRET_IMAGE)

    def stored():
        keys = [each["Key"] for each in s3.list_objects_v2(Bucket="state")["Contents"]]
        return {key: s3.get_object(Bucket="state", Key=key)["Body"].read().decode() for key in keys}

    def state():
        return json.loads(stored()[".pulumi/stacks/gpu-fabric/ci.json"])["checkpoint"]["latest"]

    # The node joins as its user data would have it.
    image = node_image.render(load_cluster(tmp_path / "stacks/Pulumi.ci.yaml").pools[0])
    lab.add_node("metal", "workstation", image.labels, taints=image.taints, nvidia_driver=False)
    pulumi("up", "--stack", "ci", "--yes", "--skip-preview")

    assert node_status(lab, "metal")["phase"] == "Ready"
    assert names.STARTUP_TAINT not in [taint["key"] for taint in lab.api.get(kinds.NODE, "metal")["spec"]["taints"]]
    assert SECRET_IMAGE in json.dumps(lab.api.items(kinds.DAEMON_SET, names.DEFAULT_NAMESPACE))
    assert (
        json.loads(pulumi("stack", "output", "pools", "--show-secrets", "--json"))["metal"]["nodeImage"]
        == image.to_data()
    )
    assert state()["secrets_providers"]["state"]["url"].startswith("awskms://alias/state")
    assert '"ciphertext"' in json.dumps(state()["resources"])

    pulumi("destroy", "--stack", "ci", "--yes", "--skip-preview")
    assert not state().get("resources")
    assert lab.api.get(kinds.GPU_POOL, "metal") is None
    assert [key for key, text in stored().items() if SECRET_IMAGE in text] == []


@pytest.mark.parametrize(
    ("example", "output", "expected"),
    [
        ("bottlerocket-eks", "userData", "max-pods = 110"),
        ("al2023-eks", "userData", "maxPods: 110"),
        ("talos-vms", "patch", "vfio_pci"),
    ],
)
def test_the_example_previews_with_no_cluster_and_no_aws(lab, tmp_path, example, output, expected):
    shutil.copytree(REPOSITORY / "examples" / example, tmp_path, dirs_exist_ok=True)
    pulumi = pulumi_in(lab, tmp_path, {"KUBECONFIG": os.devnull})
    pulumi("stack", "init", "test")
    printed = pulumi("preview")
    assert ":GpuPool " in printed
    assert expected in printed.partition(f"    {output}")[2]
