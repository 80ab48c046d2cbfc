"""Look-ups, and resources made from our arguments, against moto's server."""

import base64
import tomllib

import pytest

from gpu_fabric.node_image import aws
from gpu_fabric.spec import SpecError
from tests.node_image import moto_server
from tests.node_image.helpers import pool

pytestmark = pytest.mark.slow

AMI = "ami-0123456789abcdef0"
BOTTLEROCKET = "bottlerocket/aws-k8s-1.34-nvidia/x86_64"


@pytest.fixture(scope="module")
def session():
    import boto3

    with moto_server.running() as environment, pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in environment.items():
            patch.setenv(name, value)
        yield boto3.Session()


def publish(folder, **values):
    """moto knows none of these parameters, and its API refuses to write below /aws."""
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.ssm.models import ssm_backends

    backend = ssm_backends[DEFAULT_ACCOUNT_ID]["us-east-1"]
    for key, value in values.items():
        name = f"/aws/service/{folder}/{key}"
        backend.put_parameter("/draft", "", value, "String", None, None, False, [], "text", None, None)
        (parameter,) = backend._parameters.pop(backend._parameters.normalize_name("/draft"))
        parameter.name = name
        backend._parameters[backend._parameters.normalize_name(name)] = [parameter]


def refusal(call, *arguments, **keywords):
    with pytest.raises(SpecError) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


def test_preflight_refuses_types_that_cannot_host_vms_and_names_those_that_can(session):
    types = ["p4d.24xlarge", "p5.48xlarge", "p6-b200.48xlarge"]
    lines = refusal(aws.preflight, pool("bottlerocket"), [*types, "g4dn.metal"], session=session).splitlines()[1:]
    for name, line in zip(types, lines, strict=True):
        assert f'"{name}": is not bare metal' in line
        assert line.endswith("use one of g4dn.metal, g7.metal")
    aws.preflight(pool("bottlerocket", workload="container"), types, session=session)


@pytest.mark.parametrize(
    ("declared", "name", "expected"),
    [
        (pool("al2023"), "m5.metal", "has no NVIDIA GPU"),
        (pool("al2023"), "g99.metal", "is not offered in us-east-1"),
        (pool("al2023"), "g5g.metal", "has the cpu graviton, but nodeImage.cpu is unset"),
        (pool("al2023", {"cpu": "graviton"}), "g4dn.metal", "use one of g5g.metal"),
        (pool("al2023", {"cpu": "amd"}), "g4dn.metal", "has the cpu intel, but nodeImage.cpu is amd"),
        (pool("al2023", fabricManager={"mode": "shared-nvswitch"}), "g7.metal", "no type in us-east-1 fits"),
    ],
)
def test_preflight_refuses(session, declared, name, expected):
    assert expected in refusal(aws.preflight, declared, name, session=session)


@pytest.mark.parametrize("system", ["bottlerocket", "al2023"])
def test_a_launch_template_and_node_group_read_back(session, system):
    ec2, eks = session.client("ec2"), session.client("eks")
    arguments = aws.managed_node_group(
        pool(system, maxUnavailable=2), ["G7.metal", "g4dn.metal"], taints=["gpu:NoExecute"]
    )
    role = "arn:aws:iam::123456789012:role/nodes"
    eks.create_cluster(name=system, roleArn=role, resourcesVpcConfig={})
    made = ec2.create_launch_template(LaunchTemplateName=system, LaunchTemplateData=arguments.api_launch_template)
    template = {"id": made["LaunchTemplate"]["LaunchTemplateId"], "version": "1"}
    names = {"clusterName": system, "nodegroupName": "gpus"}
    eks.create_nodegroup(
        **names, nodeRole=role, subnets=["subnet-1"], launchTemplate=template, **arguments.api_node_group
    )

    group = eks.describe_nodegroup(**names)["nodegroup"]
    (version,) = ec2.describe_launch_template_versions(LaunchTemplateId=group["launchTemplate"]["id"])[
        "LaunchTemplateVersions"
    ]
    assert base64.b64decode(version["LaunchTemplateData"]["UserData"]).decode() == arguments.image.text
    assert version["LaunchTemplateData"].keys() == {"UserData", "MetadataOptions"}
    assert group["amiType"] == f"{system.upper()}_x86_64_NVIDIA"
    assert (group["instanceTypes"], group["labels"]) == (["g4dn.metal", "g7.metal"], {"example.com/pool": "gpus"})
    assert group["taints"] == [
        {"key": "gpu", "effect": "NO_EXECUTE"},
        {"key": "gpu-fabric.io/not-ready", "value": "true", "effect": "NO_SCHEDULE"},
    ]


def test_every_ami_type_is_one_that_eks_knows(session):
    known = session.client("eks").meta.service_model.shape_for("AMITypes").enum
    variants = [("bottlerocket", f"aws-k8s-1.34{end}") for end in ("", "-nvidia", "-fips", "-nvidia-fips")]
    found = {
        aws.managed_node_group(pool(system, {"variant": variant, "cpu": cpu}), name).node_group["ami_type"]
        for system, variant in [*variants, ("al2023", "standard"), ("al2023", "nvidia")]
        for cpu, name in (("intel", "g4dn.metal"), ("graviton", "g5g.metal"))
    }
    assert len(found) == 12
    assert found <= set(known)


def test_the_version_in_ssm_decides_the_settings(session):
    declared = pool("bottlerocket", {"version": None})
    publish(f"{BOTTLEROCKET}/latest", image_id=AMI, image_version="1.64.0-1a2b3c4d")
    arguments = aws.managed_node_group(declared, "g4dn.metal", look_up=True)
    assert arguments.node_group["release_version"] == "1.64.0-1a2b3c4d"
    assert "image_id" not in arguments.launch_template
    settings = tomllib.loads(arguments.image.text)["settings"]
    assert ("kubelet-device-plugins" in settings, "kubelet-dra-drivers" in settings) == (True, False)
    objects = aws.karpenter_objects(declared, "g4dn.metal", cluster_name="main", role="nodes", look_up=True)
    assert objects.node_class["spec"]["amiSelectorTerms"] == [{"id": AMI}]

    publish(f"{BOTTLEROCKET}/latest", image_version="1.62.0-1a2b3c4d")
    assert "1.63.0 or later" in refusal(aws.managed_node_group, declared, "g4dn.metal", look_up=True)


def test_al2023_is_looked_up(session):
    folder = "eks/optimized-ami/1.34/amazon-linux-2023/x86_64/nvidia/recommended"
    publish(folder, image_id=AMI, release_version="1.34.1-20251001")
    found = aws.look_up_ami(pool("al2023"), kubernetes_version="1.34", session=session)
    assert found == aws.Ami(AMI, "1.34.1-20251001", f"/aws/service/{folder}/image_id")


def test_parameters_of_your_own(session):
    declared = pool("bottlerocket", {"version": "1.66"})
    assert f"SSM lacks /copy/{BOTTLEROCKET}/1.66.0/image_id" in refusal(aws.look_up_ami, declared, prefix="/copy")
    for key, value in (("image_id", AMI), ("image_version", "1.66.0-1a2b3c4d")):
        session.client("ssm").put_parameter(Name=f"/copy/{BOTTLEROCKET}/1.66.0/{key}", Value=value, Type="String")
    assert aws.look_up_ami(declared, prefix="/copy").id == AMI


def test_missing_credentials_are_explained(session, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    assert "credentials allow ec2:DescribeInstanceTypes" in refusal(aws.preflight, pool("al2023"), "g4dn.metal")


def test_the_offline_check_of_the_cpu_agrees_with_the_catalogue(session):
    cpus = {"Intel": "intel", "AMD": "amd", "AWS": "graviton"}
    pages = session.client("ec2").get_paginator("describe_instance_types").paginate()
    makers = {
        each["InstanceType"]: each["ProcessorInfo"]["Manufacturer"]
        for each in pages.search("InstanceTypes[?GpuInfo.Gpus[0].Manufacturer == 'NVIDIA']")
    }
    assert set(makers.values()) == cpus.keys()
    for name, maker in makers.items():
        for cpu in cpus.values():
            declared = pool("al2023", {"cpu": cpu}, workload="container")
            if cpu == cpus[maker]:
                aws.managed_node_group(declared, name)
            else:
                assert f"set nodeImage.cpu to {cpus[maker]}" in refusal(aws.managed_node_group, declared, name)
