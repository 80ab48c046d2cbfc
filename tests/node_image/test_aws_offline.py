import pytest

from gpu_fabric.node_image import aws
from gpu_fabric.spec import SpecError
from tests.node_image.helpers import TAINT, pool

AMI = aws.Ami("ami-0123456789abcdef0", "1.66.0")
CLUSTER = {"cluster_name": "main", "role": "nodes"}


@pytest.mark.parametrize(
    ("declared", "keywords", "expected"),
    [
        (pool("bottlerocket"), {"instance_types": "p5.48xlarge"}, "not bare metal, so it cannot host VMs; use a type"),
        (pool("bottlerocket"), {"instance_types": "g5g.metal"}, "set nodeImage.cpu to graviton"),
        (pool("al2023", {"cpu": "graviton"}), {}, "has the cpu intel, but nodeImage.cpu is graviton"),
        (pool("al2023", {"cpu": "amd"}), {}, "set nodeImage.cpu to intel"),
        (pool("al2023", {"cpu": "grace"}), {"instance_types": "g5g.metal"}, "set nodeImage.cpu to graviton"),
        (pool("al2023", {"version": "1.34.1"}), {}, "write it like 1.34.1-20251101"),
        (pool("bottlerocket"), {"instance_types": []}, "list from 1 to 20"),
        (pool("bottlerocket"), {"instance_types": "metal"}, "is not an instance type"),
        (pool("bottlerocket"), {"kubernetes_version": "1.35"}, "differs from 1.34"),
        (pool("al2023"), {"kubernetes_version": 1.30}, "write it as text"),
        (pool("bottlerocket", {"variant": "metal-k8s-1.29"}), {}, "not a variant for EKS"),
        (pool("talos-1.14"), {}, "use bottlerocket or al2023"),
        (pool("al2023"), {"taints": ["a=$(id):NoSchedule"]}, "is not a taint"),
        (pool("al2023"), {"taints": [f"{TAINT['key']}:NoExecute"]}, "use nodeImage.startupTaint"),
        (pool("al2023"), {"ami": "ami-0123456789abcdef0"}, "is not an AMI"),
        (pool("al2023"), {"ami": AMI}, "spec.cluster.cidr: is needed to join"),
        (pool("bottlerocket"), {"ami": AMI}, '"api-server"]: is needed to join'),
        (pool("bottlerocket"), {"user_data": "settings.motd = 'a \"b\"'"}, "settings.motd = "),
        (pool("bottlerocket"), {"user_data": "[settings.a.'b.c']\nd = 1"}, "whose name needs quotes"),
        (pool("bottlerocket"), {"user_data": "settings.a = [1, 'b']"}, "mixes types"),
        (pool("bottlerocket", {"variant": None}), {"user_data": {"settings": {"motd": "ü" * 8200}}}, "at most 16384"),
    ],
)
def test_a_node_group_is_refused(declared, keywords, expected):
    with pytest.raises(SpecError) as caught:
        aws.managed_node_group(declared, **{"instance_types": "g4dn.metal"} | keywords)
    assert expected in str(caught.value)


def test_your_own_ami_leaves_out_what_eks_then_forbids():
    join = {"api-server": "https://example.com", "cluster-certificate": "Y2E=", "cluster-name": "main"}
    user_data = {"settings": {"kubernetes": join, "motd": 'say "hi"'}}
    arguments = aws.managed_node_group(pool("bottlerocket"), "g4dn.metal", ami=AMI, user_data=user_data)
    assert arguments.api_launch_template["ImageId"] == AMI.id
    assert not arguments.node_group.keys() & {"ami_type", "release_version", "version"}
    assert TAINT["key"] in arguments.image.text


def test_the_limit_is_exact_and_is_warned_of_early():
    def sized(size):
        spare = size - len(
            aws.managed_node_group(pool("bottlerocket"), "g7.metal", user_data='settings.motd=""').image.text
        )
        return aws.managed_node_group(pool("bottlerocket"), "g7.metal", user_data={"settings": {"motd": "x" * spare}})

    assert "with what EKS adds" not in str(sized(12_288).image.warnings)
    assert "with what EKS adds" in str(sized(16_384).image.warnings)
    with pytest.raises(SpecError, match="is 16385 bytes"):
        sized(16_385)


def test_a_selector_on_the_groups_name_names_the_group():
    declared = pool("al2023", nodeSelector={"eks.amazonaws.com/nodegroup": "metal"})
    parameters = aws.managed_node_group(declared, "g7.metal").api_node_group
    assert parameters["nodegroupName"] == "metal"
    assert "labels" not in parameters


@pytest.mark.parametrize(
    ("system", "image", "parameter"),
    [
        ("bottlerocket", {"variant": "standard"}, "bottlerocket/aws-k8s-1.34/x86_64/1.66.0"),
        ("bottlerocket", {"version": None}, "bottlerocket/aws-k8s-1.34-nvidia/x86_64/latest"),
        ("al2023", {}, "eks/optimized-ami/1.34/amazon-linux-2023/x86_64/nvidia/recommended"),
        (
            "al2023",
            {"version": "1.34.1-20251101"},
            "eks/optimized-ami/1.34/amazon-linux-2023/x86_64/nvidia/"
            "amazon-eks-node-al2023-x86_64-nvidia-1.34-v20251101",
        ),
    ],
)
def test_karpenter_gets_the_variant_by_parameter_and_the_taint_on_the_pool(system, image, parameter):
    objects = aws.karpenter_objects(
        pool(system, image), "g4dn.metal", **CLUSTER, kubernetes_version="1.34", taints=["gpu=yes:NoSchedule"]
    )
    assert objects.node_class["spec"]["amiSelectorTerms"] == [{"ssmParameter": f"/aws/service/{parameter}/image_id"}]
    assert "NoSchedule" not in objects.node_class["spec"]["userData"]
    template = objects.node_pool["spec"]["template"]
    assert template["metadata"]["labels"] == {"example.com/pool": "gpus"}
    assert template["spec"]["startupTaints"] == [TAINT]
    assert template["spec"]["taints"] == [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}]
    assert template["spec"]["expireAfter"] == "Never"
    assert objects.image.warnings[-1].path == ("replicas",)


def test_karpenter_launches_what_the_selector_selects():
    selector = {"karpenter.sh/nodepool": "metal", "karpenter.sh/capacity-type": "reserved"}
    objects = aws.karpenter_objects(pool("bottlerocket", nodeSelector=selector), "g7.metal", **CLUSTER, replicas=0)
    assert (objects.node_pool["metadata"]["name"], objects.node_pool["spec"]["replicas"]) == ("metal", 0)
    assert {r["key"]: r["values"] for r in objects.node_pool["spec"]["template"]["spec"]["requirements"]} == {
        "karpenter.sh/capacity-type": ["reserved"],
        "node.kubernetes.io/instance-type": ["g7.metal"],
    }


@pytest.mark.parametrize(
    ("declared", "keywords", "expected"),
    [
        (pool("al2023"), {}, "kubernetes_version: is needed"),
        (pool("al2023", {"version": "1.34.1"}), {"kubernetes_version": "1.34"}, "write it like 1.34.1-20251101"),
        (pool("bottlerocket"), {"user_data": "settings.kubernetes.node-labels.a = 'b'"}, "replaced by Karpenter"),
        (pool("al2023"), {"user_data": "spec: {kubelet: {flags: ['--register-with-taints=a:NoExecute']}}"}, "`taints`"),
        (pool("bottlerocket"), {"replicas": -1}, "0 or more"),
        (pool("bottlerocket"), {"role": ""}, "role: is empty"),
        (pool("bottlerocket", nodeSelector={"kubernetes.io/hostname": "a"}), {}, "matches no node"),
        (pool("bottlerocket", nodeSelector={"node.kubernetes.io/instance-type": "g7.metal"}), {}, "make them agree"),
    ],
)
def test_karpenter_objects_are_refused(declared, keywords, expected):
    with pytest.raises(SpecError) as caught:
        aws.karpenter_objects(declared, "g4dn.metal", **CLUSTER | keywords)
    assert expected in str(caught.value)


def test_a_look_up_refuses_an_undated_version_before_it_asks():
    with pytest.raises(SpecError, match="has no date"):
        aws.look_up_ami(pool("al2023", {"version": "1.34.1"}), kubernetes_version="1.34", session=object())


def test_a_family_that_we_do_not_know_is_taken_on_trust():
    group = aws.managed_node_group(pool("al2023", {"cpu": "amd"}), "g99.metal").node_group
    assert group["instance_types"] == ["g99.metal"]
