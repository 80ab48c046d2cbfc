"""Which hosts each entry point's agent accepts. None of these reaches a cluster."""

import runpy
import sys

import pytest

from gpu_fabric.daemon import logs

SHIPPED, LAB = "gpu_fabric", "gpu_fabric.cli.lab_main"


@pytest.fixture
def start_agent(tmp_path, monkeypatch, capsys):
    """Gives the exit status and the error of an agent whose kubeconfig is missing."""
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "no-kubeconfig"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setattr(logs, "configure", lambda *_, **__: None)  # or it would set up this process's logging

    def start(module, root):
        monkeypatch.setattr(sys, "argv", [module, "agent", "--node=a", f"--host-root={root}"])
        with pytest.raises(SystemExit) as ended:
            runpy.run_module(module, run_name="__main__")
        return ended.value.code, capsys.readouterr().err

    return start


@pytest.fixture
def unmarked_root(tmp_path):
    """A tree that the lab did not make."""
    boot_id = tmp_path / "root/proc/sys/kernel/random/boot_id"
    boot_id.parent.mkdir(parents=True)
    boot_id.write_text("1")
    return tmp_path / "root"


def test_the_shipped_agent_refuses_a_simulated_host(start_agent, machine):
    host, _ = machine("gh200")
    status, error = start_agent(SHIPPED, host.root)
    assert (status, host.writes()) == (1, [])
    assert error.startswith(f"Error: {host.root} is a simulated host")
    assert f"python -m {LAB} agent" in error


def test_the_labs_agent_refuses_any_other_host(start_agent, unmarked_root):
    status, error = start_agent(LAB, unmarked_root)
    assert status == 1
    assert error.startswith(f"Error: {unmarked_root} is not a whole simulated host")


def test_each_goes_on_to_its_cluster_with_its_own_kind_of_host(start_agent, machine, unmarked_root):
    for module, root in ((SHIPPED, unmarked_root), (LAB, machine("gh200")[0].root)):
        assert "no-kubeconfig" in start_agent(module, root)[1]
