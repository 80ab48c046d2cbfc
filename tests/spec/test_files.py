import json

import pytest

from gpu_fabric.spec import SpecError, files, load_cluster

CLEAN = """\
image: registry.example.com/gpu-fabric:0.1.0
pools:
  - name: hgx
    nodeSelector: {gpu: true, version: 1.10, country: no, zero: 007}
    maxUnavailable: 2
    devices:
      addresses: [10:00.0]
"""
DATA = {
    "image": "registry.example.com/gpu-fabric:0.1.0",
    "pools": [
        {
            "name": "hgx",
            "node_selector": {"gpu": "true", "version": "1.10", "country": "no", "zero": "007"},
            "max_unavailable": 2,
            "devices": {"addresses": ["0000:10:00.0"]},
        }
    ],
}
STACK = "encryptionsalt: x\nconfig:\n  kubernetes:context: prod\n" + "".join(
    f"  {'' if line.startswith(' ') else 'gpu-fabric:'}{line}\n" for line in CLEAN.splitlines()
)
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12))


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_cluster(path)

    return write_and_load


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        STACK,
        STACK.replace("gpu-fabric:pools", "GPU_Fabric:pools"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32-le"),
        f"# mine\n---\n{CLEAN}---\n",
        CLEAN.replace("maxUnavailable: 2", "<<: {maxUnavailable: 2, name: other}"),
        json.dumps(DATA, indent="\t"),
    ],
    ids=range(11),
)
def test_a_file_as_people_save_it_means_what_was_typed(load, content):
    assert load(content) == files.ClusterSpec.parse(DATA)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("", "the file is empty; it needs at least `image"),
        ("# nothing\n", "the file is empty"),
        ("- a\n", "does not hold a mapping"),
        (CLEAN + "image: again\n", "image: is repeated at line 8"),
        ('{"image": "a", "image": "b"}', "image: is repeated"),
        ("image: a\npools:\n\t- name: a\n", "indent with spaces"),
        (f"{CLEAN}---\n{CLEAN}", "2 YAML documents"),
        ("image: caf\xe9\n".encode("latin-1"), "line 1 is not UTF-8"),
        ("image: \x07\n", "control characters"),
        (f"```yaml\n{CLEAN}```\n", "backticks"),
        (json.dumps({"image": "\U0001f3a8"}), 'image = "\U0001f3a8": is not an image reference'),
        ("config: {pools: []}\n", "image: is required"),
        ("config: {gpu-fabric:image: a}\n", "write [] for none"),
        (STACK.replace("gpu-fabric:pools", "gpu-fabirc:pools"), "did you mean gpu-fabric:pools?"),
        (STACK + "gpu-fabric:wait: accepted\n", "is outside `config`"),
        ("encryptionsalt: x\n", "has no settings"),
        ("#" * (files.MAX_BYTES + 1), "larger than 256 KiB"),
        (BOMB, "use fewer aliases"),
        ("a: &a [*a]\n", "refers to itself"),
        ("[" * 100, "nested more than"),
        ("[" * 100_000, "nest"),
    ],
    ids=range(21),
)
def test_a_bad_file_names_the_cause_and_the_fix(load, content, expected):
    with pytest.raises(SpecError, match=r"cluster\.yaml") as caught:
        load(content)
    assert expected in str(caught.value)


@pytest.mark.parametrize(
    ("project", "key"),
    [
        ("kubernetes-gpu", "kubernetes:context"),
        ("kubernetes-gpu", "kubernetes:namespace"),
        ("pulumi-gpu", "pulumi:tags"),
        ("openstack-gpu", "openstack:region"),
    ],
)
def test_the_keys_of_pulumi_and_its_providers_are_no_slips(project, key):
    assert files.stack_keys([key, f"{project}:pools"], project) == {"pools": f"{project}:pools"}


def test_an_argument_under_a_providers_name_is_still_a_slip():
    with pytest.raises(SpecError, match="did you mean openstack-gpu:imagePullPolicy"):
        files.stack_keys(["openstack:imagePullPolicy", "openstack-gpu:pools"], "openstack-gpu")


def test_a_missing_file_or_a_folder_is_refused(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(SpecError, match="cannot be read"):
            load_cluster(path)


def test_a_stacks_secret_is_read_as_a_stand_in(load):
    assert load("config:\n  pools: []\n  gpu-fabric:image:\n    secure: v1:abc\n").image == "secret"


@pytest.mark.parametrize(
    ("config", "lacking"),
    [
        ("", "gpu-fabric:image and gpu-fabric:pools"),
        ("config: {gpu-fabric:pools: []}", "gpu-fabric:image"),
        ("config: {image: a}", "gpu-fabric:pools"),
    ],
)
def test_settings_that_may_be_in_a_pulumi_environment_are_not_called_missing(load, config, lacking):
    with pytest.raises(SpecError, match=f"environment: may hold {lacking}, which `config` lacks, but only Pulumi"):
        load(f"environment: [platform/prod]\n{config}")


def test_a_stack_file_that_has_its_settings_may_import_an_environment(load):
    assert load(f"environment: [platform/prod]\n{STACK}") == load(CLEAN)
