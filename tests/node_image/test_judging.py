"""A fault is the same fault in every form of user data: refused where it is certain and fatal, and else warned of."""

import random

import pytest

from gpu_fabric.node_image import render
from gpu_fabric.node_image.reading import linux, shell
from gpu_fabric.node_image.reading.notes import Notes
from gpu_fabric.node_image.rendering import pool_needs
from gpu_fabric.spec import SpecError
from gpu_fabric.spec.boot.judge import judge
from tests.node_image import forms
from tests.node_image.forms import cloud_config, machine_config, multipart, written
from tests.node_image.helpers import DRA, SYSTEMS, pool

REFUSED, WARNED = "refused", "warned"
CONTAINER = {"workload": "container"}
SHARED = {"fabricManager": {"mode": "shared-nvswitch"}}
IN_CONTAINER = {"fabricManager": {"mode": "shared-nvswitch", "driver": {"version": "595.91.07", "os": "ubuntu24.04"}}}
MODPROBE = "/etc/modprobe.d/mine.conf"
PIN = "options vfio-pci ids=10DE:2330,10de:1aef disable_vga=1\n"
PINNED = "would pin 10de:2330 to vfio-pci at boot, but the DRA driver must find it on nvidia"


def verdict(declared, user_data):
    """What the user data brings about, beyond what the pool alone is warned of."""
    try:
        found = render(declared, user_data).warnings
    except SpecError as error:
        return REFUSED, str(error)
    alone = render(declared).warnings
    new = [str(warning) for warning in found if warning not in alone and "no first line" not in warning.message]
    return (WARNED, "\n".join(new)) if new else (None, "")


def check(declared, user_data, outcome, *texts):
    found, message = verdict(declared, user_data)
    assert found == outcome, message
    for text in texts:
        assert text in message


@pytest.mark.parametrize("form", forms.as_files("", ""))
def test_a_file_that_pins_a_dra_pools_gpu_is_refused_however_it_is_encoded(form):
    system, user_data = forms.as_files(MODPROBE, PIN)[form]
    check(pool(system, **DRA), user_data, REFUSED, f'["{MODPROBE}"] = "vfio-pci.ids=10DE:2330,10de:1aef": {PINNED}')


@pytest.mark.parametrize("command", forms.writing_commands("", ""))
def test_a_command_that_writes_that_file_is_warned_of(command):
    script = f"#!/bin/bash\n{forms.writing_commands(MODPROBE, PIN)[command]}\n"
    check(pool("al2023", **DRA), script, WARNED, f'script["{MODPROBE}"]', PINNED)


@pytest.mark.parametrize("place", forms.as_commands(""))
def test_a_command_is_read_wherever_it_stands(place):
    system, user_data = forms.as_commands("grubby --update-kernel=ALL --args=iommu=off")[place]
    check(pool(system), user_data, WARNED, '"iommu=off": conflicts: the pool needs iommu=pt')


@pytest.mark.parametrize(
    ("system", "user_data"),
    [
        ("ubuntu", written("/etc/default/grub", 'GRUB_CMDLINE_LINUX="quiet module_blacklist=i8042,vfio_pci"')),
        ("rhel", written("/usr/lib/modprobe.d/a.conf", "install vfio-pci \\\n /bin/false")),
        ("openshift", machine_config(kernelArguments={"shouldExist": ["module_blacklist=vfio_pci"]})),
        ("openshift", {"spec": {"kernelArguments": ["module_blacklist=vfio_pci"]}}),
        ("talos-1.13", {"machine": {"install": {"extraKernelArgs": ["module_blacklist=vfio_pci"]}}}),
        ("talos-1.14", {"customization": {"extraKernelArgs": ["module_blacklist=vfio_pci"]}}),
        ("bottlerocket", 'settings.boot.kernel-parameters.module_blacklist = ["i8042,vfio_pci"]'),
        ("bottlerocket", "settings.kernel.modules.vfio-pci.autoload = true"),  # not allowed, so blocked
    ],
)
def test_a_blocked_vfio_is_refused_on_every_system(system, user_data):
    check(pool(system), user_data, REFUSED, "conflicts: the pool needs the module vfio_pci")


@pytest.mark.parametrize(
    ("image", "keys", "line", "outcome", "text"),
    [
        ({}, {}, "blacklist vfio-pci", WARNED, "the module vfio_pci"),  # it still loads by name
        ({}, {}, "install vfio_iommu_type1 /bin/true", WARNED, "the module vfio_iommu_type1"),
        ({}, CONTAINER, "install vfio-pci /bin/false", None, ""),
        ({}, SHARED, "install nvidia /bin/false", REFUSED, "the module nvidia"),
        ({}, SHARED, "blacklist nvidia", WARNED, "the module nvidia"),
        (
            {},
            CONTAINER,
            "install nvidia /bin/false",
            WARNED,
            "the module nvidia",
        ),  # an operator's container may load it
        ({}, IN_CONTAINER, "install nvidia /bin/false", None, ""),
        ({}, {}, "install nvidia /bin/false", None, ""),
        ({"cpu": "amd"}, {}, "install kvm_amd /bin/false", WARNED, "the module kvm_amd"),
        ({"cpu": "amd"}, {}, "install kvm_intel /bin/false", None, ""),
        ({"modules": ["ib_umad"]}, {}, "blacklist ib_umad", WARNED, "the module ib_umad"),
        ({}, {}, "options nvidia-drm modeset=1", WARNED, "580.105.08"),
        ({}, CONTAINER, "options nvidia-drm modeset=1", None, ""),
        ({"kernelArguments": ["kvm.ignore_msrs=1"]}, {}, "options kvm ignore_msrs=0", WARNED, "kvm.ignore_msrs=1"),
        ({"kernelArguments": ["kvm.ignore_msrs=1"]}, {}, "options kvm ignore_msrs=1", None, ""),
        ({}, {}, "softdep drm pre: nouveau", WARNED, "free of nouveau"),
        ({}, {}, "install vfio-pci /usr/local/bin/override.sh", WARNED, "not checked"),
        ({}, DRA, "# options vfio-pci ids=10de:2330\nblacklist nouveau\noptions nouveau modeset=0", None, ""),
        ({}, {}, PIN, WARNED, "nodeImage.vfioIds"),
        ({}, DRA, "options vfio_pci ids=0x10de:0x2330:ffffffff:ffffffff", REFUSED, PINNED),
        ({}, DRA | {"devices": {"ids": ["10de:27b8"]}}, PIN, WARNED, "move the IDs to nodeImage.vfioIds"),
        ({}, DRA | {"devices": {"addresses": ["3b:00.0"]}}, PIN, WARNED, PINNED),
        ({"vfioIds": ["10de:1aef"]}, DRA, PIN, WARNED, PINNED),  # the command line's `ids` wins
        ({"vfioIds": ["10de:1aef"]}, DRA, "options vfio-pci ids=10DE:1AEF", None, ""),
        ({}, DRA, "options pci-stub ids=10de:2330", WARNED, "would pin 10de:2330 to pci-stub"),
        ({}, SHARED, PIN, WARNED, "module IDs"),  # the agent lends an idle GPU back to nvidia
        ({}, SHARED, "options vfio-pci ids=10de:22a3", REFUSED, "would pin 10de:22a3"),
        ({}, CONTAINER, PIN, WARNED, "keeps its GPUs on NVIDIA's driver"),  # nothing loads vfio-pci
    ],
)
def test_only_what_can_never_work_is_refused(image, keys, line, outcome, text):
    check(pool("ubuntu", image, **keys), written(MODPROBE, line), outcome, text)


@pytest.mark.parametrize(
    ("system", "image", "user_data", "text"),
    [
        ("rhel", {"kernelArguments": ["rd.driver.blacklist=vfio_pci"]}, None, "the module vfio_pci"),
        ("rhel", {"kernelArguments": ["iommu.passthrough=Y"], "iommuPassthrough": False}, None, "iommu.passthrough=0"),
        ("talos-1.14", {}, "{kind: KernelModuleConfig, name: vfio_pci, parameters: [a=1 ids=8086:10fb]}", "vfioIds"),
    ],
)
def test_a_spelling_that_was_accepted_and_works_is_only_warned_of(system, image, user_data, text):
    assert text in str(render(pool(system, image), user_data).warnings)


def test_two_files_can_be_fatal_together():
    files = [{"path": MODPROBE, "content": PIN}, {"path": "/etc/modules-load.d/a.conf", "content": "vfio-pci\n"}]
    check(pool("rhel", **CONTAINER), cloud_config(write_files=files), REFUSED, "would pin 10de:2330")


def test_a_file_that_the_node_will_not_have_or_read_is_not_refused():
    declared, entry = pool("rhel", **DRA), {"path": MODPROBE, "content": PIN}
    check(declared, written("/etc/modprobe.d/mine.conf.off", PIN), None)
    check(declared, cloud_config(write_files=[entry, entry | {"content": ""}]), None)
    parts = [("text/cloud-config", each) for each in (written(MODPROBE, PIN), written("/etc/motd", "hello"))]
    check(declared, multipart(*parts), WARNED, "parts[0].write_files")
    check(declared, multipart(*reversed(parts)), REFUSED, "parts[1].write_files")


@pytest.mark.parametrize(
    ("system", "cpu", "name", "line", "outcome"),
    [
        ("ubuntu", "intel", "grub.d/zz.cfg", 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX intel_iommu=off"', REFUSED),
        ("ubuntu", "intel", "grub.d/60.cfg", "GRUB_CMDLINE_LINUX_DEFAULT='intel_iommu=off'", REFUSED),
        ("ubuntu", "amd", "grub.d/60.cfg", "GRUB_CMDLINE_LINUX=amd_iommu=off", REFUSED),
        ("ubuntu", "intel", "grub.d/60.cfg", "GRUB_CMDLINE_LINUX=intel_iommu=off", WARNED),  # ours comes later
        ("ubuntu", "intel", "grub", "GRUB_CMDLINE_LINUX_DEFAULT=intel_iommu=off", WARNED),  # cloud images overwrite it
        ("ubuntu", "amd", "grub.d/60.cfg", "GRUB_CMDLINE_LINUX_DEFAULT=intel_iommu=off", WARNED),
        ("ubuntu", "intel", "grub.d/zz.cfg", "if [ -e /a ]; then GRUB_CMDLINE_LINUX_DEFAULT=iommu=off; fi", WARNED),
        ("rhel", "intel", "grub", "GRUB_CMDLINE_LINUX=iommu=off", WARNED),  # grubby does not read it
        ("ubuntu", "intel", "grub.d/60.cfg", "GRUB_CMDLINE_LINUX=iommu.passthrough=0", WARNED),
        ("ubuntu", "intel", "grub.d/zz.cfg", 'GRUB_CMDLINE_LINUX="console=ttyS0"', WARNED),  # it drops ours
        ("ubuntu", "intel", "grub.d/60.cfg", 'GRUB_CMDLINE_LINUX="console=ttyS0"', None),
        ("ubuntu", "intel", "grub.d/zz.cfg", 'GRUB_CMDLINE_LINUX="${GRUB_CMDLINE_LINUX} intel_iommu=on,sm_on"', None),
    ],
)
def test_grub_is_judged_in_the_order_that_it_reads_its_files(system, cpu, name, line, outcome):
    texts = ["conflicts: the pool needs"] if outcome else []
    check(pool(system, {"cpu": cpu}), written(f"/etc/default/{name}", line), outcome, *texts)


@pytest.mark.parametrize(
    ("keys", "command", "text"),
    [
        ({}, "grubby --update-kernel ALL --remove-args 'quiet intel_iommu'", "needs intel_iommu=on; do not remove"),
        ({}, "rpm-ostree kargs --append=amd_iommu=off", "needs an IOMMU that is on"),
        ({}, "sed -i 's/^GRUB_CMDLINE_LINUX=\"/&iommu=off /' /etc/default/grub", "needs iommu=pt"),
        ({}, "sed -i 's/intel_iommu=off/intel_iommu=on/' /etc/default/grub", None),
        (DRA, "modprobe vfio-pci ids=10de:2330", PINNED),
        (DRA, "echo '10de 2330' > /sys/bus/pci/drivers/vfio-pci/new_id", PINNED),
        (DRA, "for d in $ALL; do driverctl set-override $d vfio-pci; done", "makes driverctl the binder"),
        (
            DRA | {"devices": {"addresses": ["3b:00.0"]}},
            "driverctl --nosave set-override 3B:00.0 vfio-pci",
            "would pin",
        ),
        (DRA | {"devices": {"addresses": ["3b:00.0"]}}, "driverctl set-override 0000:5e:00.0 vfio-pci", None),
        ({}, "echo vfio-pci >/sys/bus/pci/devices/0000:3b:00.0/driver_override", "the binder of this function"),
        ({}, "modprobe -a vhost nouveau", "free of nouveau"),
        ({}, "modprobe -r nouveau # modprobe nouveau", None),
        ({}, "echo 'do not run: grubby --args=iommu=off'", None),
        (
            IN_CONTAINER,
            "DEBIAN_FRONTEND=noninteractive apt-get -y install jq nvidia-driver-580-server",
            "in a container",
        ),
        (IN_CONTAINER, "sh /tmp/NVIDIA-Linux-x86_64-580.95.05.run --silent", "in a container"),
        (IN_CONTAINER, "apt-get install nvidia-container-toolkit cuda-toolkit; apt-get purge nvidia-driver-580", None),
        (SHARED, "dnf module install nvidia-driver:open-dkms", None),
        (SHARED, "systemctl mask --now nvidia-fabricmanager.service", "the host's Fabric Manager"),
        ({}, "curl -sfL $URL | sh -s - agent --node-label node-role.kubernetes.io/gpu=1", "a kubelet may not set it"),
        ({}, f"curl $URL > {MODPROBE}", "is written by a command, so it was not checked"),
    ],
)
def test_commands(keys, command, text):
    check(pool("ubuntu", **keys), cloud_config(runcmd=[command]), *((WARNED, text) if text else (None,)))


@pytest.mark.parametrize(
    ("path", "content", "text"),
    [
        ("/etc/driverctl.d/pci-0000:3b:00.0", "vfio-pci\n", "makes driverctl the binder"),
        (
            "/etc/udev/rules.d/9.rules",
            'ATTR{vendor}=="0x10de", ATTR{device}=="0x2330", ATTR{driver_override}="vfio-pci"',
            PINNED,
        ),
        ("/etc/dracut.conf.d/a.conf", 'kernel_cmdline+=" rd.driver.blacklist=vfio_pci "', "the module vfio_pci"),
        ("/etc/kernel/cmdline", "root=/dev/sda iommu=off", "iommu=pt"),
        (
            "/etc/default/kubelet",
            "KUBELET_EXTRA_ARGS=--register-with-taints=a:NoSchedule",
            "would replace gpu-fabric.io",
        ),
        ("/etc/sysconfig/kubelet", 'KUBELET_EXTRA_ARGS="--node-labels=example.com/pool=b"', "example.com/pool=gpus"),
        ("/etc/rancher/k3s/config.yaml", "node-taint: [gpu]", "is not a taint"),
        ("/etc/rancher/k3s/config.yaml", "node-taint: ['a:NoSchedule']", None),
        ("/etc/rancher/k3s/config.yaml.d/90.yaml", "node-taint: ['a:NoSchedule']", "would replace"),
        (
            "/root/join.yaml",
            "kind: JoinConfiguration\nnodeRegistration: {taints: [{key: a, effect: NoExecute}]}",
            "would",
        ),
    ],
)
def test_other_files(path, content, text):
    check(pool("ubuntu", **DRA), written(path, content), *((WARNED, text, path) if text else (None,)))


@pytest.mark.parametrize(
    ("system", "keys", "user_data", "path"),
    [
        ("ubuntu", IN_CONTAINER, cloud_config(packages=["jq", ["nvidia-open", "580"]]), 'packages[1] = "nvidia-open"'),
        ("ubuntu", IN_CONTAINER, cloud_config(drivers={"nvidia": {"license-accepted": True}}), "drivers.nvidia: "),
        ("al2023", {}, cloud_config(packages=["kmod-nvidia-open-dkms"]), "a second NVIDIA driver"),
    ],
)
def test_a_second_driver_is_reported_by_path(system, keys, user_data, path):
    check(pool(system, **keys), user_data, WARNED, path)


def extensions(*names):
    return {"customization": {"systemExtensions": {"officialExtensions": [f"siderolabs/{name}" for name in names]}}}


@pytest.mark.parametrize(
    ("image", "name", "outcome", "text"),
    [
        ({}, "nvidia-container-toolkit-lts", REFUSED, "set nodeImage.driverBranch to lts"),
        ({"driverBranch": "lts"}, "nvidia-fabricmanager-production", REFUSED, "adds those of lts"),
        ({}, "nonfree-kmod-nvidia-production", WARNED, "set nodeImage.kernelModuleType to proprietary"),
        ({}, "nvidia-fabricmanager-production", None, ""),
        ({}, "nvidia-gdrdrv-device", None, ""),
    ],
)
def test_talos_extensions_agree_with_ours(image, name, outcome, text):
    path = ["customization.systemExtensions.officialExtensions"] if outcome else []
    check(pool("talos-1.14", image, **CONTAINER), extensions(name), outcome, text, *path)


def test_the_key_that_a_conflict_names_ends_it():
    declared = pool("talos-1.14", {"kernelModuleType": "proprietary", "driverBranch": "lts"}, **CONTAINER)
    image = render(declared, extensions("nonfree-kmod-nvidia-lts"))
    assert (image.schematic, image.warnings) == (
        extensions("nvidia-container-toolkit-lts", "nonfree-kmod-nvidia-lts"),
        [],
    )


@pytest.mark.parametrize(
    ("user_data", "outcome", "text"),
    [
        (
            {"kind": "KernelModuleConfig", "name": "vfio-pci", "parameters": ["a=1", "ids=10de:2330"]},
            REFUSED,
            "would pin",
        ),
        ({"customization": {"extraKernelArgs": ["module_blacklist=nvidia"]}}, REFUSED, "the module nvidia"),
        ({"customization": {"extraKernelArgs": ["modprobe.blacklist=nvidia"]}}, None, ""),
        ({"kind": "PCIDriverRebindConfig", "name": "0000:3b:00.0", "targetDriver": "vfio-pci"}, REFUSED, "would pin"),
        ({"kind": "PCIDriverRebindConfig", "name": "0000:5e:00.0", "targetDriver": "vfio-pci"}, None, ""),
        ({"kind": "SysfsConfig", "params": {"bus.pci.drivers.vfio-pci.new_id": "10de 2330"}}, WARNED, "would pin"),
        ({"kind": "EtcFileConfig", "name": "modprobe.d/a.conf", "contents": PIN}, WARNED, "would pin"),
        ({"kind": "KubeletConfig", "extraArgs": {"node-labels": "node-role.kubernetes.io/a="}}, REFUSED, "may not set"),
    ],
)
def test_talos_documents(user_data, outcome, text):
    check(pool("talos-1.14", **DRA, **CONTAINER, devices={"addresses": ["3b:00.0"]}), user_data, outcome, text)


@pytest.mark.parametrize(
    ("system", "user_data"),
    [
        ("al2023", "spec: {kubelet: {config: {featureGates: {KubeletPodResourcesGet: false}}}}"),
        ("al2023", "spec: {kubelet: {flags: [--feature-gates, 'A=true,KubeletPodResourcesGet=false']}}"),
        ("talos-1.13", "machine: {kubelet: {extraConfig: {featureGates: {KubeletPodResourcesGet: false}}}}"),
        ("rhel", written("/etc/rancher/rke2/config.yaml", "kubelet-arg: [feature-gates=KubeletPodResourcesGet=false]")),
    ],
)
def test_kata_needs_the_kubelets_gate(system, user_data):
    check(pool(system, workload="kata"), user_data, WARNED, "through which Kata finds")
    check(pool(system, workload="kata"), user_data.replace("Get: false", "Get: true").replace("=false", "=true"), None)
    check(pool(system), user_data, None)


@pytest.mark.parametrize(
    ("system", "user_data", "why"),
    [
        ("ubuntu", "#include\nhttps://example.com/user-data", "is fetched by the node"),
        ("ubuntu", "## template: jinja\n#cloud-config\nhostname: {{ v1.region }}", "is a template"),
        ("ubuntu", "#!/usr/bin/python3\nprint()", "is not a shell script"),
        ("rhel", written(MODPROBE, "", source={"uri": "https://example.com/a"}), "is fetched by the node"),
        ("rhel", written(MODPROBE, "a", encoding="b64"), "is not valid base64"),
        ("rhel", written(MODPROBE, forms.b64("text"), encoding="gz+b64"), "is not valid gzip"),
        ("rhel", written(MODPROBE, forms.packed(" " * 2_000_000), encoding="gz+b64"), "unpacks to over 1024 KiB"),
        ("rhel", written("/etc/modules", "loop\n" * 2001), "follows 2000 other boot settings"),
        ("rhel", "#!/bin/sh\n" + "sh <<A\n" * 10, "nests scripts more than 8 deep"),
        ("rhel", "#!/bin/sh\ncat <<END\nEND \ngrubby --args=iommu=off\n", "not alone on its line"),
        ("al2023", "#cloud-config\n[", "is not a cloud-config that can be read"),
        ("openshift", forms.ignition_file(MODPROBE, "https://example.com/a"), "is fetched by the node"),
        ("bottlerocket", 'settings.bootstrap-containers.a = {mode = "once"}', "can change any setting"),
    ],
    ids=range(13),
)
def test_what_cannot_be_judged_is_said(system, user_data, why):
    check(pool(system), user_data, WARNED, why, "so it was not checked against the pool")


def test_a_finding_quotes_no_more_of_a_line_than_the_fault():
    command = "TOKEN=hunter2 grubby --args='rd.luks.key=hunter2 iommu=off' && join --token hunter2"
    outcome, message = verdict(pool("rhel"), cloud_config(runcmd=[command]))
    assert (outcome, "hunter2" in message) == (WARNED, False)


@pytest.mark.parametrize("system", SYSTEMS)
def test_our_own_output_is_found_faultless(system):
    declared = pool(system, {"vfioIds": ["10de:1aef"]}, workload="kata")
    check(declared, render(declared).text, None)


def test_a_script_is_split_as_a_shell_splits_it():
    script = shell.parse("A=1; a \"b $A\"\\ c'$A' \\\n d 2>/dev/null >out # e\nf <<X |\ng $A $B\nX\nh<<<i&&j")
    assert [(each.words, each.here, each.piped, each.target) for each in script.commands] == [
        (["a", "b 1 c$A", "d"], None, False, "out"),
        (["f"], "g 1 $B\n", False, None),
        (["h"], "i", True, None),
        (["j"], None, False, None),
    ]


WORDS = (
    "echo printf cat tee base64 gunzip sh sudo env chroot sed grubby modprobe driverctl systemctl dnf install mask "
    f"set-override options softdep alias vfio-pci ids=10de: -c -d -a --args s/ s %s {MODPROBE} /etc/default/grub "
    "A=$A$A /sys/driver_override /etc/rancher/k3s/config.yaml --node-labels= $A "
    "' \" \\ | > << <<- <<< ; ( ` # \n \n é"
).split(" ")


def test_no_script_is_refused_or_ends_in_a_traceback():
    needs, seeded = pool_needs(pool("rhel", **DRA)), random.Random(1)
    for _ in range(300):
        notes = Notes()
        linux.read_script(notes, script := " ".join(seeded.choices(WORDS, k=30)))
        assert judge(needs, notes.statements).problems == [], script
