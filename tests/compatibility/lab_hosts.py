"""Today's simulated hosts, served to the agents of `released_image`."""

import contextlib
import functools
import socketserver
import threading
from multiprocessing.connection import Connection

from gpu_fabric.host import BlockedError, HostError
from gpu_fabric.lab.hardware import SimulatedHost

_open = functools.cache(SimulatedHost)
# The first release runs nvidia-smi for one card while it unbinds another, which can hang that unbind.
# Its first install is not what is tested, so its calls take turns.
_one_at_a_time = threading.Lock()


class _Call(socketserver.BaseRequestHandler):
    def handle(self):
        with Connection(self.request.dup().detach()) as agent, contextlib.suppress(EOFError, ConnectionError):
            agent.send(_answer(*agent.recv()))


def _answer(root, method, args, kwargs):
    """Our own errors go by name, since the other side has its own classes."""
    try:
        with _one_at_a_time:
            return None, getattr(_open(root), method)(*args, **kwargs)
    except BlockedError as error:
        return "BlockedError", error.args
    except HostError as error:
        return "HostError", error.args
    except OSError as error:
        return error, None


@contextlib.contextmanager
def served(socket):
    with socketserver.ThreadingUnixStreamServer(str(socket), _Call) as server:
        server.daemon_threads = True
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
