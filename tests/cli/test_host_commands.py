import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from gpu_fabric.cli import binding, inspection

GPU = "0000:1b:00.0"


def run(command, host, *arguments, **environment):
    environment = {"HOST_ROOT": str(host.root), "BIND_NVSWITCHES": None, **environment}
    return CliRunner().invoke(command, arguments, env=environment, catch_exceptions=False)


def snapshot(host):
    return {path: path.lstat().st_mtime_ns for path in host.root.rglob("*")}


@pytest.mark.parametrize(
    "text", ["", "1b:00", "1b:00.8", "1b:20.0", "../1b:00.0", "1b:00.0\nx", "10de:2330", "\u0661b:00.0"]
)
def test_a_bad_address_is_wrong_usage(machine, text):
    host, _ = machine("gh200")
    result = run(binding.bind, host, "-d", text)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "such as 0000:3b:00.0" in result.stderr


@pytest.mark.parametrize("arguments", [[], ["--all", "-d", GPU], ["--all=false"]])
def test_exactly_one_way_of_selecting(machine, arguments):
    result = run(binding.unbind, machine("gh200")[0], *arguments)
    assert result.exit_code == 2
    assert "either --all or --device-id" in result.stderr


@pytest.mark.parametrize(
    ("command", "arguments", "variable", "count"),
    [
        (binding.bind, ["-a"], None, 8),
        (binding.bind, ["--all", "--bind-nvswitches"], None, 12),
        (binding.bind, ["-all=true", "-bind-nvswitches=true"], None, 12),
        (binding.bind, ["--all"], "true", 12),
        (binding.bind, ["--all"], "false", 8),
        (binding.bind, ["--all"], "", 8),
        (binding.bind, ["--all", "--bind-nvswitches=false"], "true", 8),
        (binding.bind, ["-d=1B:00.0", "--device-id", GPU, "--device-id=07:00.0"], "true", 2),
        (binding.unbind, ["--all"], "1", 12),
        (binding.unbind, ["--all", "--unbind-nvswitches"], None, 12),
    ],
)
def test_flags_and_variables_of_vfio_manage(machine, command, arguments, variable, count):
    result = run(command, machine("hgx-h100")[0], *arguments, "--dry-run", BIND_NVSWITCHES=variable)
    assert (result.exit_code, len(result.stdout.splitlines())) == (0, count)


@pytest.mark.parametrize(
    "argument", ["--dry-run=", "-dry-run= ", "--bind-nvswitches=", "--json=", "--state-dir=", "--host-root=", "-d="]
)
def test_an_unset_shell_variable_is_wrong_usage(machine, argument, tmp_path_factory, monkeypatch):
    host, _ = machine("gh200")
    monkeypatch.chdir(elsewhere := tmp_path_factory.mktemp("cwd"))
    result = run(binding.bind, host, "--all", argument)
    assert (result.exit_code, host.writes(), list(elsewhere.iterdir())) == (2, [], [])


@pytest.mark.parametrize(("command", "more"), [(binding.bind, ["--dry-run"]), (inspection.doctor, [])])
def test_a_typed_flag_that_has_no_effect_is_warned_of(machine, command, more):
    host, _ = machine("hgx-h100")
    typed = run(command, host, "-d", GPU, "--bind-nvswitches", *more)
    inherited = run(command, host, "-d", GPU, *more, BIND_NVSWITCHES="true")
    assert (typed.exit_code, typed.stdout) == (0, inherited.stdout)
    assert ["NVSwitches" in each.stderr for each in (typed, inherited)] == [True, False]


def test_a_holders_name_cannot_steer_the_terminal(machine):
    host, _ = machine("hgx-h100")
    host.hold([GPU], "a\x1b]0;\nb")
    for output in (run(inspection.inventory, host).stdout, run(binding.bind, host, "-d", GPU).stderr):
        assert r"a\x1b]0;\nb (pid 1001)" in output


def test_inventory_on_a_latin_1_terminal(machine):
    command = [sys.executable, "-m", "gpu_fabric", "inventory", "--host-root", machine("workstation")[0].root]
    ended = subprocess.run(command, env={"PYTHONIOENCODING": "latin-1"}, capture_output=True)
    assert (ended.returncode, ended.stderr, ended.stdout.count(b"10de:1e04")) == (0, b"", 2)


def test_a_refusal_gives_status_1_and_the_rest_is_done(machine):
    host, _ = machine("hgx-h100")
    host.hold([GPU], "trainer")
    result = run(binding.bind, host, "-d", GPU, "-d", "43:00.0", "--json")
    message = "It is open through nvidia in trainer (pid 1001). Stop that, or wait for it."
    assert result.exit_code == 1
    assert json.loads(result.stdout) == {
        "moves": [{"address": "0000:43:00.0", "from": "nvidia", "to": "vfio-pci"}],
        "refusals": [{"address": GPU, "reason": "InUse", "message": message}],
        "warnings": [],
    }
    assert result.stderr == f"refused {GPU}: InUse: {message}\n"
    assert run(binding.restore, host, "--all").stdout == "0000:43:00.0  vfio-pci -> nvidia\n"


def test_dry_runs_and_reports_only_read(machine):
    host, binder = machine("workstation")
    for _ in range(2):
        before = snapshot(host)
        for command in (binding.bind, binding.restore, binding.unbind):
            assert run(command, host, "--all", "--dry-run").exit_code == 0
        assert run(inspection.doctor, host).exit_code == run(inspection.inventory, host).exit_code == 0
        assert snapshot(host) == before
        assert run(binding.bind, host, "-d", "3d:00.0").exit_code == 0
    assert len(binder.held()) == 4


@pytest.mark.parametrize("command", [binding.bind, inspection.inventory, inspection.doctor])
def test_a_host_root_that_is_no_host(tmp_path, command):
    arguments = ["--host-root", str(tmp_path), *["--all"] * (command is binding.bind)]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    assert "Set --host-root" in result.stderr


def test_a_state_directory_that_cannot_be_made(machine):
    host, _ = machine("gh200")
    result = run(binding.bind, host, "--all", "--state-dir", str(host.path("proc/cmdline/x")))
    assert (result.exit_code, host.writes()) == (1, [])
    assert "another --state-dir" in result.stderr


def test_inventory_is_a_tree(machine):
    host, _ = machine("workstation")
    run(binding.bind, host, "-d", "3f:00.0")
    host.hold(["0000:3d:00.0"], "python3", pod="ml/train")
    assert run(inspection.inventory, host).stdout.splitlines() == [
        "2 GPUs, 0 NVSwitches, IOMMU on",
        "NUMA node 0",
        "├─ 0000:3d:00.0  gpu       10de:1e04  group 48   nvidia  in use by python3 (pid 1001, pod ml/train)",
        "│  ├─ 0000:3d:00.1  audio     10de:10f7  group 48   snd_hda_intel",
        "│  ├─ 0000:3d:00.2  usb       10de:1ad6  group 48   xhci_hcd",
        "│  └─ 0000:3d:00.3  ucsi      10de:1ad7  group 48   nvidia-gpu",
        "└─ 0000:3f:00.0  gpu       10de:1e04  group 49   vfio-pci",
        "   ├─ 0000:3f:00.1  audio     10de:10f7  group 49   vfio-pci",
        "   ├─ 0000:3f:00.2  usb       10de:1ad6  group 49   vfio-pci",
        "   └─ 0000:3f:00.3  ucsi      10de:1ad7  group 49   vfio-pci",
    ]


def test_inventory_as_json(machine):
    document = json.loads(run(inspection.inventory, machine("desktop")[0], "--json").stdout)
    assert [(group["number"], len(group["members"])) for group in document["groups"]] == [(15, 9), (16, 4)]
    gpu = document["cards"][1]["functions"][0]
    assert (gpu["address"], gpu["numa"], gpu["bootDisplay"], gpu["holders"]) == ("0000:07:00.0", None, True, [])


@pytest.mark.parametrize(
    ("cmdline", "cpu", "words"),
    [
        ("ro intel_iommu=off", "GenuineIntel", "booted with intel_iommu=off"),
        ("intel_iommu=on intel_iommu=igfx_off,off", "GenuineIntel", "booted with intel_iommu=off"),
        ("amd_iommu=off", "AuthenticAMD", "booted with amd_iommu=off"),
        ("ro", "GenuineIntel", "Add intel_iommu=on"),
        ("intel_iommu=on", "GenuineIntel", "Enable it in the firmware"),
        ("ro", "AuthenticAMD\nflags: hypervisor", "bare-metal instance"),
    ],
)
def test_doctor_says_why_there_is_no_iommu(machine, cmdline, cpu, words):
    host, _ = machine("workstation", iommu=False)
    host.path("proc/cmdline").write_text(cmdline)
    host.path("proc/cpuinfo").write_text(cpu)
    result = run(inspection.doctor, host)
    assert (result.exit_code, result.stdout.count(words)) == (1, 1)
    assert "can move" not in result.stdout


def test_doctor_warns_of_what_a_vm_would_miss(machine):
    host, _ = machine("workstation", vfio_ids=["10de:10f7"])
    host.path("dev/kvm").unlink()
    document = json.loads(run(inspection.doctor, host, "--json").stdout)
    assert document["ready"]
    assert {warning["reason"] for warning in document["warnings"]} == {"NoKvm", "AudioOnVfio"}


def test_a_reader_that_has_left_gets_no_traceback(machine):
    host, binder = machine("gh200")
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "gpu_fabric", "bind", "--all", "--host-root", host.root]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr, len(binder.held())) == (1, b"", 1)


def test_bind_imports_no_library_but_click():
    code = "import sys; before = set(sys.modules); import gpu_fabric.cli.binding; print(*set(sys.modules) - before)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"click", "gpu_fabric"}
    assert [name for name in modules if name.startswith("gpu_fabric.lab")] == []
