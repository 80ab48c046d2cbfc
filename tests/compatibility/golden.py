"""What each stack file puts on nodes. `python -m tests.compatibility.golden` writes it into golden/."""

import json
import shutil
from pathlib import Path

import yaml

from tests.compatibility import command
from tests.compatibility.release import ROOT

FOLDER = Path(__file__).with_name("golden")
# declarations/ keeps the released stack files that have changed since.
_FILES = [*sorted(ROOT.glob("stacks/Pulumi.*.yaml")), *sorted(FOLDER.parent.glob("declarations/Pulumi.*.yaml"))]
STACKS = {path.name.split(".")[1]: path for path in _FILES}

_PINNED_PODS = ("driver", "dra-driver", "device-plugin")


class _Dumper(yaml.SafeDumper):
    """Shows a script as a block of lines."""

    def represent_str(self, text):
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)

    def represent_list(self, items):
        has_script = any(isinstance(item, str) and "\n" in item for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=False if has_script else None)


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(list, _Dumper.represent_list)


def rendered(stack):
    """Bytes by file name, which is the pool's or DaemonSet's name and then what the file is."""
    path, files = STACKS[stack], {}
    for obj in json.loads(_output("render", path, "--json"))["items"]:
        name, component = obj["metadata"]["name"], obj["metadata"]["labels"]["app.kubernetes.io/component"]
        if obj["kind"] == "DaemonSet" and component in _PINNED_PODS:
            text = yaml.dump(obj["spec"], Dumper=_Dumper, default_flow_style=None, width=120)
            files[f"{name}.{component}.yaml"] = text.encode()
        elif obj["kind"] == "GpuPool" and "nodeImage" in obj["spec"]:
            files[f"{name}.user-data.txt"] = _output("node-image", path, "--pool", name)
            if obj["spec"]["nodeImage"]["os"] == "talos":
                files[f"{name}.schematic.yaml"] = _output("node-image", path, "--pool", name, "--schematic")
    return files


def stored(stack):
    return {path.name: path.read_bytes() for path in FOLDER.glob(f"{stack}/*")}


def write():
    """A file that another stack has too becomes a link to it."""
    files = {FOLDER / stack / name: content for stack in STACKS for name, content in rendered(stack).items()}
    shutil.rmtree(FOLDER, ignore_errors=True)
    first = {}
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        if first.setdefault(content, path) == path:
            path.write_bytes(content)
        else:
            path.symlink_to(".." / first[content].relative_to(FOLDER))


def _output(*arguments):
    result = command.run(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout_bytes


if __name__ == "__main__":
    write()
