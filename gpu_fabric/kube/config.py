"""Finding the cluster and the credentials, in the order in which kubectl does."""

import os
from pathlib import Path
from typing import Any

import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config.kubeconfig import SingleConfig

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


def load(kubeconfig: Path | str | None, context: str) -> SingleConfig:
    """Raises whatever the parser trips over."""
    listed = [Path(each) for each in os.environ.get("KUBECONFIG", "").split(os.pathsep) if each]
    # As with kubectl, a listed file that is missing is passed over.
    files = [Path(kubeconfig)] if kubeconfig else [each for each in listed if each.expanduser().exists()] or listed
    config = _merged(files) if files else KubeConfig.from_env()
    single = config.get(context or None)
    if single is None:
        raise ConfigError("it has no current context")
    return single


def _merged(files: list[Path]) -> KubeConfig:
    """The first file to set something wins. A relative path starts from the file that holds it."""
    merged: dict[str, Any] = {section: [] for section in _SECTIONS}
    for file in (each.expanduser().absolute() for each in reversed(files)):
        content = yaml.safe_load(file.read_bytes()) or {}
        for section, key in _SECTIONS.items():
            for entry in content.get(section) or ():
                own = entry[key] = entry.get(key) or {}
                own |= {name: str(file.parent / own[name]) for name in _PATH_KEYS if own.get(name)}
                merged[section].append(entry)
        if content.get("current-context"):
            merged["current-context"] = content["current-context"]
    return KubeConfig.from_dict(merged, fname=files[0])
