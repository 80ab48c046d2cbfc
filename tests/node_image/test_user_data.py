"""A user's own user data: kept as the same text, or refused by name."""

import email
import gzip
import json
import re
import tomllib

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpu_fabric.node_image import render
from gpu_fabric.spec import SpecError
from tests.node_image.helpers import SYSTEMS, TAINT, documents, files, parts, pool, refusal, warnings

AWKWARD = 'it\'s "quoted"\n$(touch /tmp/x) `id` \\n %s\n---\n--gpu-fabric\nEND\n\tgrüße 日本語 🙂 \n'
MIME = """\
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary="//"

--//
Content-Type: {}

{}
--//
Content-Type: text/x-shellscript; charset="us-ascii"
Content-Disposition: attachment; filename="join.sh"

#!/bin/sh
echo grüße
--//--
"""
SAMPLES = {
    "bottlerocket": '[settings]\nmotd = """\ngrüße\nall\n"""\n[settings.kubernetes]\nmax-pods = 50\n',
    "talos-1.13": "machine:\n  nodeLabels:\n    team: vision\n  files:\n    - content: |\n        grüße\n        all\n",
    "talos-1.14": "apiVersion: v1alpha1\nkind: KubeNodeConfig\nannotations:\n  note: grüße\n",
    "ubuntu": "#cloud-config\nruncmd:\n  - echo grüße\n",
    "rhel": "#!/bin/sh\necho grüße\n",
    "al2023": MIME.format("application/node.eks.aws", "spec:\n  cluster:\n    name: main\n"),
    "openshift": "kind: MachineConfig\nmetadata:\n  annotations:\n    note: grüße\n",
}
# Where each format can hold free text.
PLACES = {
    "bottlerocket": ("settings", "motd"),
    "talos-1.13": ("machine", "nodeAnnotations", "note"),
    "talos-1.14": ("machine", "token"),
    "ubuntu": ("final_message",),
    "rhel": ("final_message",),
    "al2023": ("spec", "containerd", "config"),
    "openshift": ("metadata", "annotations", "note"),
}


def read_back(system, text):
    if system == "bottlerocket":
        return tomllib.loads(text)
    return documents(parts(text)[0][1] if system == "al2023" else text)[-1 if system == "openshift" else 0]


@pytest.mark.parametrize("system", SYSTEMS)
@settings(max_examples=12)
@given(st.text(st.characters(codec="utf-8"), max_size=40))
@example(AWKWARD)
@example("on")
@example("a\r\nb\x85\u2028")
def test_text_comes_back_the_same(system, text):
    user_data = text
    for key in reversed(PLACES[system]):
        user_data = {key: user_data}
    found = read_back(system, render(pool(system), user_data).text)
    for key in PLACES[system]:
        found = found[key]
    assert found == text


@pytest.mark.parametrize("system", ["ubuntu", "al2023"])
@pytest.mark.parametrize("body", [AWKWARD, AWKWARD.encode("ascii", "ignore").decode(), "no last newline"])
def test_a_script_comes_back_the_same(system, body):
    assert ("text/x-shellscript", f"#!/bin/sh\n{body}") in parts(render(pool(system), f"#!/bin/sh\n{body}").text)


@pytest.mark.parametrize("value", ['a"b', "a'b", "a\nb", "$(id)", "grüße", "a,b=c d"])
def test_awkward_labels_are_refused_by_name(value):
    assert re.search("labels.team = .*is not a label value", refusal(pool("ubuntu", {"labels": {"team": value}})))
    assert "is not a label key" in refusal(pool("ubuntu", {"labels": {value: "x"}}))
    for system, user_data in {
        "bottlerocket": {"settings": {"kubernetes": {"node-labels": {"team": value}}}},
        "talos-1.13": {"machine": {"nodeLabels": {"team": value}}},
        "talos-1.14": {"kind": "KubeNodeConfig", "labels": {"team": value}},
        "al2023": {"spec": {"kubelet": {"flags": [f"--node-labels=team={value.replace(',b=', '')}"]}}},
    }.items():
        assert re.search("team = .*is not a label value", refusal(pool(system), user_data))


@pytest.mark.parametrize("value", ["y", "on", "true", "null", "1e30", "1.10", "0o17", "0x1F", "012", "2024-01-02"])
def test_a_label_that_looks_like_another_type_is_quoted(value):
    assert f"  team: '{value}'\n" in render(pool("talos-1.14", {"labels": {"team": value}})).text


def test_unquoted_values_are_written_as_typed():
    image = render(
        pool("talos-1.13"), "machine:\n  env:\n    A: on\n    B: 1.10\n    C: 0o644\n    D: 10:00\n    y: 2024-01-02\n"
    )
    assert "    A: on\n    B: 1.10\n    C: 0o644\n    D: 10:00\n    y: 2024-01-02\n" in image.text
    assert image.data[0]["machine"]["env"] == {"A": "on", "B": 1.1, "C": 0o644, "D": "10:00", "y": "2024-01-02"}
    user_data = "ssh_pwauth: no\nwrite_files:\n- {path: /a, permissions: 0644, content: !!binary aGk=}\n"
    merged = yaml.safe_load(render(pool("ubuntu"), user_data).text)
    assert (merged["ssh_pwauth"], merged["write_files"][-1]) == (False, yaml.safe_load(user_data)["write_files"][0])


@pytest.mark.parametrize("system", SYSTEMS)
def test_files_as_people_save_them(system):
    clean = SAMPLES[system]
    expected = render(pool(system), clean).text
    assert expected != render(pool(system)).text
    crlf = clean.replace("\n", "\r\n")
    for saved in (
        crlf,
        f"\n\n{clean}",
        clean.replace("\n", "\r"),
        clean.replace("#cloud-config", "#Cloud-Config").replace("Content-Type:", "CONTENT-TYPE:").encode(),
        *(crlf.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
    ):
        assert render(pool(system), saved).text.replace("CONTENT-TYPE", "Content-Type") == expected
    assert render(pool(system), b"\xef\xbb\xbf \r\n").text == render(pool(system)).text
    assert "the user data is empty" in warnings(pool(system), b"")


@pytest.mark.parametrize("system", ["bottlerocket", "talos-1.13", "talos-1.14", "ubuntu", "openshift"])
def test_our_own_output_merges_without_change(system):
    text = render(pool(system), SAMPLES[system]).text
    assert render(pool(system), text).text == text


def test_none_keeps_its_place_in_a_list():
    image = render(pool("ubuntu"), {"mounts": [["ephemeral0", None, "auto"]], "hostname": None})
    assert image.data["mounts"] == yaml.safe_load(image.text)["mounts"] == [["ephemeral0", None, "auto"]]
    assert "hostname" not in image.data


def test_carriage_returns_go_only_before_a_line_feed():
    many = "\r" * 100_000
    assert parts(render(pool("ubuntu"), f"#!/bin/sh{many}\na{many}b").text)[0][1] == f"#!/bin/sh\na{many}b"


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000, "0o" + "7" * 5000], ids=["10", "16", "8"])
def test_a_huge_number_in_yaml_stays_as_typed(number):
    assert f'"token": "{number}"' in json.dumps(render(pool("talos-1.13"), f"machine: {{token: {number}}}").data)


def test_a_cloud_config_without_its_first_line_is_warned_of():
    assert "has no first line #cloud-config" in warnings(pool("ubuntu"), "runcmd:\n- |\n  #!/bin/sh\n")
    assert warnings(pool("ubuntu"), "#cloud-config\na: 1") == warnings(pool("ubuntu"), {"a": 1}) == ""


def test_a_note_before_the_parts_and_a_second_closing_line_lose_nothing():
    clean = MIME.format("text/cloud-config", "a: 1")
    padded = clean.replace("\n--//\n", "\nThis is a multi-part message.\n--//\n", 1) + "\n--//--\n"
    assert render(pool("ubuntu"), padded).text == render(pool("ubuntu"), clean).text


@pytest.mark.parametrize("name", ["grüße.sh", "日本語 " * 20 + ".sh"])
def test_a_parts_file_name_is_kept(name):
    text = render(pool("ubuntu"), MIME.format("text/cloud-config", "a: 1").replace("join.sh", name)).text
    assert text.isascii()
    assert email.message_from_string(text).get_payload(1).get_filename() == name


def test_reordered_user_data_gives_the_same_text():
    assert render(pool("ubuntu"), "a: 1\nb: 2\n").text == render(pool("ubuntu"), "b: 2\na: 1\n").text
    one, other = "settings.a = 1\nsettings.b = 2", "settings.b = 2\nsettings.a = 1"
    assert render(pool("bottlerocket"), one).text == render(pool("bottlerocket"), other).text


@pytest.mark.parametrize(
    ("system", "user_data", "theirs", "ours"),
    [
        ("bottlerocket", "settings.kubelet-device-plugins.nvidia.enabled = true", "= true", "with false"),
        ("bottlerocket", 'settings.boot.kernel-parameters.intel_iommu = ["off"]', "intel_iommu=off", "intel_iommu=on"),
        ("bottlerocket", "settings.kernel.modules.vfio-pci.allowed = false", "= false", "module vfio_pci"),
        ("bottlerocket", 'settings.kubernetes.node-labels."example.com/pool" = "x"', '"x"', '"gpus"'),
        ("bottlerocket", f'settings.kubernetes.node-taints."{TAINT["key"]}" = ":NoExecute"', "NoExecute", "NoSchedule"),
        ("talos-1.13", "machine: {nodeLabels: {example.com/pool: x}}", '"x"', '"gpus"'),
        ("talos-1.13", "machine: {kubelet: {extraArgs: {register-with-taints: 'a:NoExecute'}}}", "a:No", "not-ready"),
        ("talos-1.14", "{kind: KubeNodeConfig, labels: {example.com/pool: x}}", '"x"', '"gpus"'),
        ("talos-1.14", "{kind: KernelModuleConfig, name: vfio_pci, parameters: [ids=1:2]}", "ids=1:2", "vfioIds"),
        ("talos-1.14", "customization: {extraKernelArgs: [intel_iommu=off]}", "intel_iommu=off", "IOMMU that is on"),
        ("ubuntu", "power_state: {mode: poweroff}", '"poweroff"', '"reboot"'),
        ("ubuntu", "power_state: {mode: reboot, condition: false}", "= false", "reboot-needed"),
        ("rhel", "write_files: [{path: /etc/modules-load.d/gpu-fabric.conf, content: kvm}]", '"kvm"', "vfio_pci"),
        ("rhel", MIME.format("text/cloud-config", "power_state: {mode: halt}"), '"halt"', '"reboot"'),
        ("al2023", "spec: {kubelet: {flags: [--node-labels=example.com/pool=x]}}", '"x"', '"gpus"'),
        (
            "al2023",
            f"spec: {{kubelet: {{flags: ['--register-with-taints={TAINT['key']}:NoExecute']}}}}",
            "NoEx",
            "NoSch",
        ),
        ("openshift", "spec: {kernelArguments: [quiet intel_iommu=off]}", "intel_iommu=off", "intel_iommu=on"),
        ("openshift", "{kind: MachineConfigPool, spec: {maxUnavailable: 5}}", "= 5", "with 1"),
    ],
)
def test_a_conflict_names_both_values(system, user_data, theirs, ours):
    message = refusal(pool(system), user_data)
    assert theirs in message
    assert ours in message


def test_all_conflicts_are_reported_together():
    user_data = "settings.boot.reboot-to-reconcile = false\nsettings.kubelet-dra-drivers.nvidia.enabled = true"
    assert refusal(pool("bottlerocket"), user_data).startswith("2 mistakes in the user data")


def test_commands_keep_their_order_and_repeats_and_come_after_ours():
    merged = render(pool("ubuntu"), "runcmd: [b, a, b]\npower_state: {mode: reboot, delay: 5}").data
    assert merged["runcmd"] == [["/usr/local/sbin/gpu-fabric-prepare-node"], "b", "a", "b"]
    assert merged["power_state"] == {"mode": "reboot", "delay": 5}
    assert "/etc/modules-load.d/gpu-fabric.conf" in files(merged)


def test_kubelet_flags_become_one_of_each():
    first = "spec: {cluster: {name: old}, kubelet: {flags: ['--node-labels=\"a=1,b=2\"', --v=2]}}"
    second = "spec: {cluster: {name: new}, kubelet: {flags: [--register-with-taints, 'gpu:NoSchedule']}}"
    image = render(pool("al2023"), MIME.format("application/node.eks.aws", f"{first}\n---\n{second}"))
    assert image.data["spec"]["cluster"] == {"name": "new"}
    assert image.data["spec"]["kubelet"]["flags"] == [
        "--node-labels=a=1,b=2,example.com/pool=gpus",
        "--register-with-taints=gpu-fabric.io/not-ready=true:NoSchedule,gpu:NoSchedule",
        "--v=2",
    ]
    assert parts(image.text)[1] == ("text/x-shellscript", "#!/bin/sh\necho grüße")
    assert 'filename="join.sh"' in image.text


def test_a_machine_config_joins_ours():
    theirs = {
        "metadata": {"name": "mine", "labels": {"machineconfiguration.openshift.io/role": "worker"}},
        "spec": {"config": {"ignition": {"version": "3.4.0"}}, "kernelArguments": ["nosmt", "iommu=pt"]},
    }
    config = render(pool("openshift"), theirs).data[1]
    assert config["metadata"] == render(pool("openshift")).data[1]["metadata"]
    assert config["spec"]["config"]["ignition"] == {"version": "3.4.0"}
    assert config["spec"]["kernelArguments"] == ["intel_iommu=on", "iommu=pt", "modprobe.blacklist=nouveau", "nosmt"]


def test_talos_takes_a_schematic_a_kubelet_image_and_other_documents():
    theirs = [
        {"customization": {"systemExtensions": {"officialExtensions": ["siderolabs/iscsi-tools"]}}},
        {"kind": "KubeletConfig", "image": "example.com/kubelet:v1.36.1"},
        {"kind": "PCIDriverRebindConfig", "name": "0000:3b:00.1", "targetDriver": "vfio-pci"},
    ]
    image = render(pool("talos-1.14"), theirs)
    assert image.schematic == theirs[0]
    assert (image.data[-2]["image"], image.data[-1]) == (theirs[1]["image"], theirs[2])
    assert "makes Talos the binder" in warnings(pool("talos-1.14"), theirs)


BOMB = "a: &a [x, x, x, x, x, x, x, x]\n" + "".join(
    f"{name}: &{name} [{', '.join([f'*{previous}'] * 8)}]\n"
    for previous, name in zip("abcdefgh", "bcdefghi", strict=True)
)


@pytest.mark.parametrize(
    ("system", "user_data", "expected"),
    [
        ("bottlerocket", "#cloud-config\nruncmd: []", "not valid TOML"),
        ("bottlerocket", "a = " + "[" * 5000, "nested too deep"),
        ("bottlerocket", "a." * 50_000 + "a = 1", "more than 32 parts"),
        ("bottlerocket", "settings = 1", "write a mapping"),
        ("bottlerocket", {"settings": {"motd": "x" * 17_000}}, "at most 16384"),
        ("al2023", "#!/bin/sh\n" + "#" * 16_000, "at most 16384"),
        ("al2023", MIME.format("text/plain", "a").removesuffix("--//--\n"), "not valid MIME"),
        ("al2023", "runcmd: [a]", "start a script with #!"),
        ("al2023", "echo hello", "start a script with #!"),
        ("ubuntu", "echo hello", "start a script with #!"),
        ("ubuntu", "# join\n\n#!/bin/bash\necho step: join", "make #! the script's first line"),
        ("ubuntu", '{"ignition": {"version": "3.2.0"}}', "ignition: belongs to Ignition"),
        ("rhel", {"apiVersion": "node.eks.aws/v1alpha1"}, "which cloud-init ignores"),
        ("ubuntu", MIME.format("text/cloud-config", "a: 1\n--//--"), "text follows the closing line --//--"),
        ("al2023", MIME.format("text/x-shellscript", "#!/bin/sh").replace("--//", "-//", 1), "precedes the first line"),
        ("ubuntu", "Content-Type: text/x-shellscript\nX: " + "ü" * 999 + "\n\n#!", "header X has over 998"),
        ("ubuntu", "a: 1\na: 2", "repeated at line 2"),
        ("ubuntu", "a:\n\tb: 1", "spaces, not tabs"),
        ("ubuntu", "a: 1\n---\nb: 2", "2 YAML documents"),
        ("ubuntu", "a: !Ref b", "!Ref"),
        ("ubuntu", "runcmd: echo", "write a list"),
        ("ubuntu", "a: " + "[" * 100_000, "nest"),
        ("ubuntu", "a: " + "[" * 40 + "]" * 40, "nested more than 32"),
        ("ubuntu", "```yaml\na: 1\n```", "Markdown fence"),
        ("ubuntu", "a: 1\nb:\xa02\nc: 3", "no-break spaces"),
        ("bottlerocket", "a =\xa01", "no-break spaces"),
        ("ubuntu", BOMB, "fewer aliases"),
        ("ubuntu", b"#" * 300_000, "larger than 256 KiB"),
        ("ubuntu", "a: grüße".encode("latin-1"), "save the file as UTF-8"),
        ("ubuntu", gzip.compress(b"a: 1", mtime=0), "give it unpacked"),
        ("ubuntu", "a: b\nc: \0", "line 2"),
        ("ubuntu", object(), "render in its apply"),
        ("ubuntu", {"a": [object()]}, "a[0]: is a object"),
        ("talos-1.13", "- op: add\n  path: /machine", "not a YAML mapping; write a strategic merge patch"),
        ("openshift", "- a", "not a YAML mapping; write a MachineConfig"),
        ("bottlerocket", {"settings": {"a": ["b", None]}}, "settings.a[1]: is None, which TOML cannot hold"),
        ("bottlerocket", "settings.a = 0x" + "f" * 5000, "settings.a: holds a whole number of more than 64 bits"),
        ("bottlerocket", "settings.a = " + "9" * 5000, "more than 64 bits; put it in quotes"),
        ("ubuntu", {"a": [10**5000]}, "a[0]: holds a whole number of more than 64 bits"),
        ("ubuntu", {"a": {10**5000: 1}}, "a: holds a whole number of more than 64 bits"),
        ("talos-1.13", "kind: KubeNodeConfig", "from Talos 1.14"),
        ("talos-1.14", "machine: {nodeLabels: {a: b}}", "move it to a KubeNodeConfig"),
        ("openshift", "kind: ConfigMap", "give a MachineConfig"),
    ],
    ids=lambda value: ascii(value)[:24] if isinstance(value, str) else "",
)
def test_bad_user_data_names_the_cause(system, user_data, expected):
    assert expected in refusal(pool(system), user_data)


KEYS = (
    "settings kubernetes node-labels node-taints boot kernel-parameters kernel modules machine nodeLabels kubelet kind "
    "name labels spec flags config ignition version metadata write_files path power_state customization parameters"
)
SHAPES = st.recursive(
    st.sampled_from([1, True, "", "vfio_pci", "KubeletConfig", "KubeNodeConfig", "--node-labels"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(["settings", "machine", "spec", "kind", "power_state", "metadata"]), SHAPES))
def test_any_shape_is_merged_or_refused(system, user_data):
    try:
        text = render(pool(system), user_data).text
    except SpecError as error:
        text = str(error.problems[0])
    else:
        assert TAINT["key"] in text
    assert text
