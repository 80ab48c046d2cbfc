"""`gpu-fabric` as the first release's image has it: released_image.py TREE SOCKET ARGUMENTS...

Its agent works on today's simulated host, which `lab_hosts` serves on SOCKET. So it depends neither on how the lab
stores a host, nor on how the lab hands one to today's agent.
"""

import sys
from multiprocessing.connection import Client

tree, socket, *arguments = sys.argv[1:]
sys.path.insert(0, tree)

from gpu_fabric import host  # noqa: E402
from gpu_fabric.cli import hosts, main  # noqa: E402


class LabHost(host.Host):
    def start_children(self, count):
        """A simulated write needs none."""


def forwarded(method):
    def call(self, *args, **kwargs):
        with Client(socket) as lab:
            lab.send((self.root, method, args, kwargs))
            error, result = lab.recv()
        if error:
            raise getattr(host, error)(*result) if isinstance(error, str) else error
        return result

    return call


for name in ("read", "write", "read_in_child", "write_in_child", "is_blocked", "run", "run_helper"):
    setattr(LabHost, name, forwarded(name))

hosts.open_host = LabHost
sys.argv[1:] = arguments
main()
