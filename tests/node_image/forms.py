"""The ways in which user data can carry one file, command or kernel argument."""

import base64
import gzip
import json
import urllib.parse

MIME = 'Content-Type: multipart/mixed; boundary="B"\n\n{}--B--\n'


def b64(raw):
    return base64.b64encode(raw if isinstance(raw, bytes) else raw.encode()).decode()


def packed(text):
    return b64(gzip.compress(text.encode()))


def cloud_config(**keys):
    return f"#cloud-config\n{json.dumps(keys)}"


def multipart(*parts):
    return MIME.format("".join(f"--B\nContent-Type: {kind}\n\n{text}\n" for kind, text in parts))


def written(path, content, **keys):
    return cloud_config(write_files=[{"path": path, "content": content, **keys}])


def machine_config(**config):
    return {"kind": "MachineConfig", "spec": {"config": config}}


def ignition_file(path, source, **keys):
    return machine_config(storage={"files": [{"path": path, "contents": {"source": source, **keys}}]})


def as_files(path, text):
    """(system, user data) by name, for each form in which the node is sure to get the file."""
    binary = f"#cloud-config\nwrite_files:\n- path: {path}\n  encoding: gzip\n  content: !!binary {packed(text)}\n"
    return {
        "plain": ("ubuntu", written(path, text)),
        "crlf": ("ubuntu", written(path, text.replace("\n", "\r\n"))),
        "no header": ("rhel", {"write_files": [{"path": path, "content": text, "append": True}]}),
        "base64": ("rhel", written(path, b64(text), encoding="B64")),
        "gzip and base64": ("ubuntu", written(path, packed(text), encoding="gz+b64")),
        "binary": ("ubuntu", binary),
        "part": ("rhel", multipart(("text/x-shellscript", "#!/bin/sh"), ("text/plain", written(path, text)))),
        "beside a NodeConfig": ("al2023", written(path, text)),
        "data URL": ("openshift", ignition_file(path, f"data:,{urllib.parse.quote(text)}")),
        "base64 URL": ("openshift", ignition_file(path, f"data:text/plain;charset=utf-8;base64,{b64(text)}")),
        "gzip URL": ("openshift", ignition_file(path, f"data:;base64,{packed(text)}", compression="gzip")),
    }


def writing_commands(path, text):
    """Shell commands that each write the file."""
    line = text.strip()
    return {
        "echo": f"echo '{line}' >{path}",
        "tee": f'echo "{line}" | sudo tee -a {path} >/dev/null',
        "printf": f"printf '%s\\n' '# mine' '{line}' >> {path}",
        "here-document": f"cat > {path} <<'EOF'\n{line}\nEOF\necho done",
        "indented here-document": f"if true; then\n\tcat <<-EOF | tee {path}\n\t{line}\n\tEOF\nfi",
        "variables": f'FILE={path}\nexport LINE="{line}"\necho "${{LINE}}" >$FILE 2>&1',
        "unpacked": f"echo {packed(text)} | base64 -d | gunzip > {path}",
        "inner shell": f"sudo -E bash -ec \"echo '{line}' > {path}\"",
    }


def as_commands(command):
    """(system, user data) by name, for each place where a command can stand."""
    script = f"#!/usr/bin/env bash\nset -eu\n{command}\n"
    unit = {"name": "mine.service", "contents": f"[Service]\nExecStart=-/usr/bin/{command}\n"}
    return {
        "runcmd": ("ubuntu", cloud_config(runcmd=["true", command])),
        "bootcmd": ("rhel", cloud_config(bootcmd=[["cloud-init-per", "once", "mine", *command.split()]])),
        "script": ("rhel", script),
        "boothook": ("al2023", f"#cloud-boothook\n{command}"),
        "script in a file": ("ubuntu", written("/opt/prepare", packed(script), encoding="gzip+base64")),
        "unit": ("openshift", machine_config(systemd={"units": [unit]})),
    }
