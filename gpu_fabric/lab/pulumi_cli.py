"""The Pulumi CLI, set up to run against a lab and nothing else."""

import os
import subprocess
import sys
from pathlib import Path

from gpu_fabric.lab import programs, provider
from gpu_fabric.lab.console import LabError, say
from gpu_fabric.lab.control_plane import ControlPlane

PASSPHRASE = "lab"


def install() -> None:
    """Fetch whatever is missing, and say which versions the lab runs."""
    kubernetes = programs.version_of(programs.program("kube-apiserver"), "--version")
    etcd = programs.version_of(programs.program("etcd"), "--version")
    pulumi = programs.version_of(programs.program("pulumi"), "version")
    found = provider.kubernetes_provider()
    say(f"Kubernetes {kubernetes}, etcd {etcd}, Pulumi {pulumi}, provider {found.version} ({found.origin})")


def environment(plane: ControlPlane) -> dict[str, str]:
    """What to add to a shell's environment. State and plugins stay in the lab's own folder."""
    link_programs(plane.folder.parent)
    return variables(plane.folder.parent, plane.kubeconfig)


def link_programs(folder: Path) -> None:
    plugin = folder / f"pulumi/plugins/resource-kubernetes-v{provider.sdk_version()}/{provider.PLUGIN}"
    links = {plugin: provider.kubernetes_provider().path}
    # Links, because the folders of those programs hold a Python of their own.
    links |= {folder / "bin" / name: programs.program(name) for name in ("pulumi", "kubectl")}
    if yaml_host := provider.installed_yaml_host():
        # A YAML host that is not beside the CLI looks for the Python host, which runs our package, among the plugins.
        python_host = programs.program("pulumi").with_name("pulumi-language-python")
        for host in filter(Path.exists, (yaml_host, python_host)):
            links[folder / "pulumi/plugins" / f"{host.name.removeprefix('pulumi-')}-v0.0.0" / host.name] = host
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(target)
    (folder / "state").mkdir(exist_ok=True)


def variables(folder: Path, kubeconfig: Path) -> dict[str, str]:
    """`environment` for a lab whose programs are linked, with this process's own PATH and Python."""
    path = [str(folder / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()]
    return {
        "KUBECONFIG": str(kubeconfig),
        "PATH": os.pathsep.join(dict.fromkeys(path)),
        "PULUMI_BACKEND_URL": (folder / "state").as_uri(),
        "PULUMI_CONFIG_PASSPHRASE": PASSPHRASE,
        "PULUMI_HOME": str(folder / "pulumi"),
        "PULUMI_PYTHON_CMD": sys.executable,
        "PULUMI_SKIP_UPDATE_CHECK": "true",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def run(plane: ControlPlane, project: Path, *arguments: str) -> str:
    """The command's output. Raises LabError with it if the command fails."""
    log = plane.folder / "pulumi.log"
    log.write_text("")
    command = [str(programs.program("pulumi")), *arguments, "--non-interactive", "--color=never"]
    process = plane.processes.start(command, log, os.environ | environment(plane), project)
    if process.wait():
        raise LabError(f"`pulumi {subprocess.list2cmdline(arguments)}` failed:\n{log.read_text()}")
    return log.read_text()
