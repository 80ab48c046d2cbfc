"""The operating system under a storm: threads, time, locks, sockets and chance, all decided by one seed."""

import concurrent.futures
import contextlib
import fcntl
import random
import sys
import threading
import time
import uuid
from types import SimpleNamespace

from gpu_fabric.publish.kubelet import rpc
from tests.storm.runtime import threads, transport
from tests.storm.runtime.scheduler import Scheduler, VirtualClock


@contextlib.contextmanager
def virtual_runtime(seed):
    """Meanwhile, the loaded modules of gpu_fabric get stand-ins in place of those of the standard library and gRPC."""
    scheduler = Scheduler(seed)
    scheduler.clock = VirtualClock(scheduler)
    scheduler.threading = threads.threading_on(scheduler)
    chance = scheduler.random
    stand_ins = {
        id(threading): scheduler.threading,
        id(concurrent.futures.ThreadPoolExecutor): threads.executor_on(scheduler.threading),
        id(fcntl): threads.fcntl_on(scheduler),
        id(time): scheduler.clock,
        id(random): SimpleNamespace(Random=random.Random, uniform=chance.uniform, randint=chance.randint),
        id(uuid): SimpleNamespace(**vars(uuid) | {"uuid4": lambda: uuid.UUID(int=chance.getrandbits(128), version=4)}),
    }
    replaced = [
        (module, key, value, stand_ins[id(value)])
        for name, module in list(sys.modules.items())
        if name.startswith("gpu_fabric.")
        for key, value in vars(module).items()
        # The simulated kernel lets no other thread run while it has its lock.
        if id(value) in stand_ins and not (value is fcntl and name.startswith("gpu_fabric.lab."))
    ]
    replaced.append((rpc, "grpc", rpc.grpc, transport.grpc_on(scheduler, scheduler.threading)))
    for module, key, _, stand_in in replaced:
        setattr(module, key, stand_in)
    try:
        yield scheduler
    finally:
        scheduler.close()
        for module, key, real, _ in replaced:
            setattr(module, key, real)
