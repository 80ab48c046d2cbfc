"""gRPC's transport in memory, since its own threads cannot be scheduled. Messages are still serialized."""

import collections
import contextlib
import os
import socket
from types import SimpleNamespace

import grpc

_LAG_SECONDS = 0.004


class _RpcError(grpc.RpcError):
    def __init__(self, code, details):
        super().__init__(f"{code.name}: {details}")
        self.code, self.details = lambda: code, lambda: details


class _Call:
    """One call, which is also its handler's context."""

    def __init__(self, scheduler, channel, server):
        self._scheduler, self._channel, self._server = scheduler, channel, server
        self._answers, self._waiters, self._callbacks = collections.deque(), [], []
        self._ended, self._error = False, None
        channel.calls[self] = server.calls[self] = None

    def abort(self, code, details):
        raise _RpcError(code, details)

    def add_callback(self, callback):
        self._callbacks.append(callback)
        return not self._ended

    def serve(self, handler, request):
        request = handler.request_deserializer(request)
        try:
            if handler.response_streaming:
                answers = handler.unary_stream(request, self)
            else:
                answers = [handler.unary_unary(request, self)]
            for answer in answers:
                if self._ended:
                    return
                self._answers.append(handler.response_serializer(answer))
                self._scheduler.wake(self._waiters)
        except _RpcError as error:
            self._error = self._error or error
        self.end()

    def end(self, code=None):
        if self._ended:
            return
        self._ended, self._error = True, _RpcError(code, code.value[1]) if code else self._error
        del self._channel.calls[self], self._server.calls[self]
        self._scheduler.wake(self._waiters)
        for callback in self._callbacks:
            self._scheduler.spawn(callback, self._server.process)

    def answers(self, timeout):
        while self._answers or not self._ended:
            if self._answers:
                yield self._answers.popleft()
            elif not self._scheduler.block(self._waiters, timeout):
                self.end(grpc.StatusCode.DEADLINE_EXCEEDED)
        if self._error:
            raise self._error


def grpc_on(scheduler, threading):
    """A stand-in for the module `grpc`. Each server has a real socket file, since our code looks at those."""
    servers = {}  # by the inode of their socket

    def touch(path):
        # The kernel's stamps are too coarse for a time that runs this fast.
        for each in (path, os.path.dirname(path)):
            with contextlib.suppress(FileNotFoundError):
                os.utime(each, (scheduler.now, scheduler.now))

    class Server:
        def __init__(self, _executor, handlers, **_):
            self.handlers, self.process, self.calls, self.running = handlers, scheduler.process, {}, False
            self._socket = socket.socket(socket.AF_UNIX)
            self.process.at_exit.append(self._drop)

        def add_insecure_port(self, target):
            self._path = target.removeprefix("unix:")
            self._unlink()
            try:
                self._socket.bind(self._path)
            except OSError as error:
                raise RuntimeError(f"Failed to bind to address {target}") from error
            self._socket.listen()
            servers[os.stat(self._path).st_ino] = self
            touch(self._path)

        def start(self):
            self.running = True

        def stop(self, _grace):
            self._drop()
            self._unlink()
            stopped = threading.Event()
            stopped.set()
            return stopped

        def _unlink(self):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path)
                touch(self._path)

        def _drop(self):
            self.running = False
            self._socket.close()
            for call in list(self.calls):
                call.end(grpc.StatusCode.UNAVAILABLE)

    class Channel(contextlib.AbstractContextManager):
        def __init__(self, target, _options=()):
            self._path, self._server, self._closed, self.calls = target.removeprefix("unix:"), None, False, {}
            scheduler.process.at_exit.append(self.close)

        def __exit__(self, *_):
            self.close()

        def close(self):
            self._closed = True
            for call in list(self.calls):
                call.end(grpc.StatusCode.CANCELLED)

        def unary_unary(self, method, serialize, parse):
            return lambda request, timeout=None: parse(*self._call(method, serialize(request)).answers(timeout))

        def unary_stream(self, method, serialize, parse):
            return lambda request: map(parse, self._call(method, serialize(request)).answers(None))

        def _call(self, method, request):
            scheduler.lag(_LAG_SECONDS)
            if self._closed:
                raise ValueError("Cannot invoke RPC on closed channel!")
            if not (self._server and self._server.running):
                with contextlib.suppress(FileNotFoundError):
                    self._server = servers.get(os.stat(self._path).st_ino)
            if not (self._server and self._server.running):
                raise _RpcError(grpc.StatusCode.UNAVAILABLE, "failed to connect to all addresses")
            details = SimpleNamespace(method=method)
            handler = next(filter(None, (each.service(details) for each in self._server.handlers)))
            call = _Call(scheduler, self, self._server)
            scheduler.spawn(lambda: call.serve(handler, request), self._server.process)
            return call

    return SimpleNamespace(**vars(grpc) | {"server": Server, "insecure_channel": Channel})
