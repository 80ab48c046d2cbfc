"""The lab's entry point: `gpu-fabric`, with an agent that works on a simulated host and refuses any other."""

from gpu_fabric.cli.commands import root
from gpu_fabric.lab.hardware import SimulatedHost

if __name__ == "__main__":
    root(prog_name="gpu-fabric", obj=SimulatedHost)  # `agent` opens its --host-root with this
