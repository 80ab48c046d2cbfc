"""`benchmarks.scale` with two changes to its harness, for more nodes than that can hold. Their figures do not compare.

Hundreds of threads share each process of agents. One that waits for Python's lock wakes every 5 ms, and with thousands
waiting that takes every core. Here they wake once a second. The simulated kubelets share one client, whose pool of
connections jams likewise, so here only a few start their agents at a time.

Usage: python -m benchmarks.scale_crowded [--runs 3] [NODES...]
"""

import sys
import threading
from unittest import mock

from benchmarks import scale
from benchmarks.fleet import Fleet

KUBELETS_AT_ONCE = 16


class PacedFleet(Fleet):
    _turns = threading.Semaphore(KUBELETS_AT_ONCE)

    def _start_agent(self, pod):
        with self._turns:
            super()._start_agent(pod)


if __name__ == "__mp_main__":  # a process of agents
    sys.setswitchinterval(1)
if __name__ == "__main__":
    with mock.patch.object(scale, "Fleet", PacedFleet):
        scale.main()
