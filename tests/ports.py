"""Ports of 127.0.0.1 for servers that must be told one, or that come back on the same."""

import itertools
import os
import socket
from contextlib import suppress

# Below the range from which systems give ports to whoever asks for any, and apart for each process.
_candidates = itertools.count(10_000 + os.getpid() % 1000 * 20)


def spare_port():
    while True:
        port = next(_candidates)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
