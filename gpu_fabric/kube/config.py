"""Finding the cluster and the credentials, in the order in which kubectl does."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config.kubeconfig import SingleConfig

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True)
class Context:
    """One context of a kubeconfig. `cluster` and `user` are its entries as written, since lightkube drops some keys."""

    parsed: SingleConfig
    cluster: dict[str, Any] = field(default_factory=dict)
    user: dict[str, Any] = field(default_factory=dict)


def load(kubeconfig: Path | str | None, context: str) -> Context:
    """Raises whatever the parser trips over."""
    files = [Path(kubeconfig)] if kubeconfig else _default_files()
    merged = _merged(files) if files else {}
    config = KubeConfig.from_dict(merged, fname=files[0]) if files else KubeConfig.from_env()
    parsed = config.get(context or None)
    if parsed is None:
        raise ConfigError("it has no current context")

    def entry(section: str, name: str | None) -> dict[str, Any]:
        return dict({each["name"]: each[_SECTIONS[section]] for each in merged.get(section, ())}.get(name, {}))

    return Context(parsed, entry("clusters", parsed.context.cluster), entry("users", parsed.context.user))


def _default_files() -> list[Path]:
    """None in a pod that has only its service account. A listed file that is missing is passed over."""
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    return [each for each in listed or [Path("~/.kube/config")] if os.path.exists(os.path.expanduser(each))] or listed


def _merged(files: list[Path]) -> dict[str, Any]:
    """The first file to set something wins. A relative path starts from the file that holds it."""
    merged: dict[str, Any] = {section: [] for section in _SECTIONS}
    for file in (each.expanduser().absolute() for each in reversed(files)):
        content = yaml.safe_load(file.read_bytes()) or {}
        for section, key in _SECTIONS.items():
            for entry in content.get(section) or ():
                own = entry[key] = {name: value for name, value in (entry.get(key) or {}).items() if value}
                own |= {name: str(file.parent / own[name]) for name in _PATH_KEYS if name in own}
                if os.sep in own.get("exec", {}).get("command", ""):
                    own["exec"]["command"] = str(file.parent / own["exec"]["command"])
                merged[section].append(entry)
        if content.get("current-context"):
            merged["current-context"] = content["current-context"]
    return merged
