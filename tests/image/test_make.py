"""`make image`, against a registry on loopback."""

import json
import os
import shutil

import httpx2
import pytest

from gpu_fabric.lab.processes import Processes, free_ports, wait_for
from tests.image.builder import BASE, REPOSITORY, require, run

_LISTS = "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json"
_ELF_MACHINES = {"amd64": 62, "arm64": 183}
_PLAIN_HTTP = "--tls-verify=false"


def make_image(*variables, environment=os.environ, check=True):
    if not shutil.which("make"):
        pytest.skip("make not found; install the packages in .ci/packages/image.txt")
    unset = ("BASE", "ENGINE", "IMAGE", "INDEX_URL", "MAKEFLAGS", "PLATFORMS")
    environment = {key: value for key, value in environment.items() if key not in unset}
    return run("make", "image", *variables, cwd=REPOSITORY, env=environment, check=check)


@pytest.fixture(scope="module")
def registry(builder, tmp_path_factory):
    """Its address. It holds `base`, for both platforms."""
    require("docker-registry", "podman", "qemu-aarch64")
    folder = tmp_path_factory.mktemp("registry")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(folder)}}, "http": {"addr": address}}
    (folder / "config.json").write_text(json.dumps(config))
    with Processes(folder) as processes:
        processes.start(["docker-registry", "serve", folder / "config.json"], folder / "log")
        wait_for(lambda: "listening on" in (folder / "log").read_text(), "the registry")
        builder.buildah("manifest", "create", "localhost/bases")
        for base in (BASE, builder.add_base("arm64")):
            builder.buildah("manifest", "add", "localhost/bases", f"containers-storage:{base}")
        builder.buildah("manifest", "push", "--all", _PLAIN_HTTP, "localhost/bases", f"docker://{address}/base")
        yield address


def _pushed_platforms(builder, registry, tag, *variables):
    flags = (f"BUILD_FLAGS={_PLAIN_HTTP}", f"PUSH_FLAGS={_PLAIN_HTTP}")
    image = f"IMAGE={registry}/gpu-fabric:{tag}"
    make_image(image, f"BASE={registry}/base", *flags, *variables, environment=builder.environment)
    assert "gpu-fabric-build" not in builder.buildah("images")
    url = f"http://{registry}/v2/gpu-fabric/manifests/{tag}"
    entries = httpx2.get(url, headers={"Accept": _LISTS}, trust_env=False, timeout=60).json()["manifests"]
    return {entry["platform"]["architecture"]: f"{registry}/gpu-fabric@{entry['digest']}" for entry in entries}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "variables", "architectures"),
    [("buildah", [], {"amd64", "arm64"}), ("podman", ["PLATFORMS=linux/arm64"], {"arm64"})],
)
def test_it_pushes_each_platform_with_its_own_code(builder, registry, engine, variables, architectures):
    images = _pushed_platforms(builder, registry, engine, f"ENGINE={engine}", *variables)
    assert images.keys() == architectures
    for architecture, image in images.items():
        root = builder.root_of(image, _PLAIN_HTTP, f"--arch={architecture}")
        native = [root / "usr/bin/python3", *root.glob("opt/gpu-fabric/**/*.so")]
        assert len(native) > 4
        assert {path.read_bytes()[18] for path in native} == {_ELF_MACHINES[architecture]}

    root = builder.root_of(images["arm64"], _PLAIN_HTTP, "--arch=arm64")
    environment = {"PYTHONHOME": f"{root}/usr", "PYTHONPATH": f"{root}/opt/gpu-fabric"}
    script = "import platform, gpu_fabric.agent.loop, gpu_fabric.controller.loop; print(platform.machine())"
    emulator = (shutil.which("qemu-aarch64"), "-L", root, root / "usr/bin/python3", "-P")
    assert run(*emulator, "-c", script, env=environment).stdout == "aarch64\n"


def test_docker_is_given_one_buildx_command(tmp_path):
    """Only the command line is checked: the tests run no Docker engine."""
    docker = tmp_path / "docker"
    docker.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    docker.chmod(0o755)
    done = make_image("--silent", f"ENGINE={docker}", "IMAGE=example.com/gf:1", "BASE=it's; a name", "PLATFORMS=x")
    assert done.stdout.splitlines() == [
        *("buildx", "build", "--file", "Containerfile", "--platform", "x", "--build-arg", "BASE=it's; a name"),
        *("--tag", "example.com/gf:1", "--push", "."),
        "Pushed example.com/gf:1 for x",
    ]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ([], "give a name to push to"),
        (["IMAGE=a b; true"], "give a name to push to"),
        (["IMAGE=example.com/gf:1", "ENGINE=absent"], "cannot find absent"),
        (["IMAGE=example.com/gf:1", "ENGINE="], "cannot find podman, buildah or docker"),
        (["IMAGE=example.com/gf:1", "ENGINE=true"], "choose podman, buildah or docker"),
    ],
)
def test_a_mistake_is_named(variables, message):
    done = make_image(*variables, check=False)
    assert done.returncode != 0
    assert message in done.stderr
