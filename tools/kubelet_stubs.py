"""Typed Python stubs for the kubelet's APIs, from our `.proto` files.

protoc's own Python output will not do. It refuses a protobuf or grpcio older than the generator's, and Pulumi decides
which ones users have. It also registers packages called `v1` and `v1beta1` in the process's default descriptor pool,
where any other copy of these APIs would clash. So only the descriptors and the type stubs come from protoc.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet

_ROOT = Path(__file__).parent.parent
_FOLDER = "gpu_fabric/publish/kubelet/api"
_BYTES_PER_LINE = 64


def render() -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    sources = sorted(f"{_FOLDER}/{path.name}" for path in (_ROOT / _FOLDER).glob("*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        descriptors = Path(folder, "descriptors")
        plugin = f"--plugin={Path(sys.executable).with_name('protoc-gen-mypy')}"
        options = ["-I.", plugin, f"--mypy_out=quiet:{folder}", f"--descriptor_set_out={descriptors}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True, cwd=_ROOT)
        files = {}
        for file in FileDescriptorSet.FromString(descriptors.read_bytes()).file:
            stem = f"{file.name.removesuffix('.proto')}_pb2"
            files[f"{stem}.py"] = _messages(file)
            files[f"{stem}.pyi"] = Path(folder, f"{stem}.pyi").read_text(encoding="utf-8")
            files[f"{stem}_methods.py"] = _methods(file, stem)
    return files


def _header(file: FileDescriptorProto, what: str) -> str:
    return f'"""The {what} of {Path(file.name).name}. Written by `make generated`: do not edit."""\n'


def _messages(file: FileDescriptorProto) -> str:
    data = file.SerializeToString(deterministic=True)
    lines = [
        _header(file, "messages"),
        "from google.protobuf.descriptor_pool import DescriptorPool",
        "from google.protobuf.message_factory import GetMessageClass\n",
        "_POOL = DescriptorPool()",
        "DESCRIPTOR = _POOL.AddSerializedFile(",
        *(f"    {data[start : start + _BYTES_PER_LINE]!r}" for start in range(0, len(data), _BYTES_PER_LINE)),
        ")\n",
        *(f'{m.name} = GetMessageClass(DESCRIPTOR.message_types_by_name["{m.name}"])' for m in file.message_type),
    ]
    return "\n".join(lines) + "\n"


def _methods(file: FileDescriptorProto, stem: str) -> str:
    package, _, module = stem.replace("/", ".").rpartition(".")
    lines = [
        _header(file, "remote methods"),
        "from gpu_fabric.publish.kubelet import rpc",
        f"from {package} import {module} as api\n",
    ]
    for service in file.service:
        for method in service.method:
            constant = re.sub(r"(?<!^)(?=[A-Z])", "_", method.name).upper()
            kind = "Streaming" if method.server_streaming else "Unary"
            types = ", ".join(f"api.{name.rpartition('.')[2]}" for name in (method.input_type, method.output_type))
            lines.append(f'{constant} = rpc.{kind}("{file.package}.{service.name}", "{method.name}", {types})')
    return "\n".join(lines) + "\n"
