"""A storm's simulated host."""

import contextlib

from gpu_fabric.lab.hardware import SimulatedHost

_WRITE_SECONDS = 0.1
_HELPER_SECONDS = 0.1
_KERNELS_OWN = ("sys/bus/pci/", "sys/kernel/")


def _remembered(method, when=lambda *_: True):
    """For a question whose answer only the simulated kernel can change. Most of a storm's time would go to these."""

    def ask(self, *arguments, **options):
        known, key = self._known, (method, arguments, *options.items())
        if key not in known:
            if not when(*arguments):
                return method(self, *arguments, **options)
            known[key] = method(self, *arguments, **options)
            self._known = known
        return known[key]

    return ask


def _is_kernels(relative):
    return relative.startswith(_KERNELS_OWN)


class StormHost(SimulatedHost):
    """Sysfs writes and calls to Fabric Manager take time, so that a fault can fall between any two.

    `node` is the Machine that it belongs to.
    """

    read = _remembered(SimulatedHost.read, _is_kernels)
    link = _remembered(SimulatedHost.link, _is_kernels)
    link_target = _remembered(SimulatedHost.link_target, _is_kernels)
    names = _remembered(SimulatedHost.names, _is_kernels)
    exists = _remembered(SimulatedHost.exists, _is_kernels)
    answers = _remembered(SimulatedHost.answers)
    drivers = _remembered(SimulatedHost.drivers)
    is_blocked = _remembered(SimulatedHost.is_blocked)
    processes = _remembered(SimulatedHost.processes)
    unplug_requests = _remembered(SimulatedHost.unplug_requests)

    def __init__(self, root):
        self._known = {}
        super().__init__(root)

    def write_in_child(self, relative, text, **options):
        self.node.scheduler.lag(_WRITE_SECONDS)
        try:
            super().write_in_child(relative, text, **options)
            if relative.endswith("/unbind"):
                self.node.unbound.append(text.strip())
        finally:
            self.node.changed()

    def run_helper(self, *arguments, **options):
        self.node.scheduler.lag(_HELPER_SECONDS)
        try:
            return super().run_helper(*arguments, **options)
        finally:
            self.node.changed()

    @contextlib.contextmanager
    def _kernel(self):
        try:
            with super()._kernel() as kernel:
                self._known = {}
                yield kernel
        finally:
            self._known = {}
