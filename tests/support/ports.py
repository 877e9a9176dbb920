"""Ports for servers that must be told theirs before they start.

A port that the kernel picks may be picked again, for anyone, until the server binds it and while
the server is down. These ports lie below the kernel's range, in blocks that one process owns.
"""

import socket
from contextlib import ExitStack

_BLOCK = 500


def unused_port():
    """A port that nothing has bound, and that no test process gets again while this one lives."""
    return next(_ports)


def _own_ports():
    with ExitStack() as owned:
        for first in range(20000, 32500, _BLOCK):
            try:
                # Whoever listens on a block's first port owns the rest.
                owned.enter_context(socket.create_server(("127.0.0.1", first)))
            except OSError:
                continue
            yield from filter(_is_free, range(first + 1, first + _BLOCK))


def _is_free(port):
    with socket.socket() as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True


_ports = _own_ports()
