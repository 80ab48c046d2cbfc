"""Folders that refuse writes. Permissions do not stop root, and a mount needs root."""

import errno
import functools
import os
import sys

_full = set()


def fill(folder):
    """Until `clear`, no file below `folder` can be opened for writing."""
    _install()
    _full.add(str(folder))


def clear(folder):
    _full.discard(str(folder))


@functools.cache
def _install():
    sys.addaudithook(_refuse)


def _refuse(event, arguments):
    writes = _full and event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes and str(arguments[0]).startswith(tuple(_full)):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), arguments[0])
