"""The tree of commands."""

import importlib

import click

from gpu_fabric import __version__

__all__ = ["root"]

# Loaded on demand, so that `inventory` does not pay for importing pydantic or a Kubernetes client.
_MODULE_BY_COMMAND = {
    "agent": "daemons",
    "bind": "binding",
    "controller": "daemons",
    "cordon": "cordons",
    "demo": "lab",
    "discover": "site",
    "doctor": "inspection",
    "explain": "insight",
    "fabric": "fabric",
    "images": "render",
    "inventory": "inspection",
    "lab": "lab",
    "monitoring": "render",
    "node-image": "node_image",
    "plan": "plan",
    "render": "render",
    "restore": "binding",
    "retire": "cordons",
    "status": "insight",
    "support-bundle": "site",
    "unbind": "binding",
    "uncordon": "cordons",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_BY_COMMAND)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULE_BY_COMMAND:
            return None
        module = importlib.import_module(f"gpu_fabric.cli.{_MODULE_BY_COMMAND[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_"))
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="gpu-fabric")
def root() -> None:
    """Turn the NVIDIA nodes of a Kubernetes cluster into hosts for GPU virtual machines.

    Exit status: 0 all done, 1 something refused or failed, 2 wrong usage, 3 `plan` would drain a node.
    """
