"""Chooses ports for daemons, which bind them only seconds later."""

from __future__ import annotations

import socket

# Linux gives ports from 32768 up to outgoing connections, so any of those may be gone when the daemon binds it.
_PORTS = range(20000, 32768, 2)
_claims: list[socket.socket] = []


def free_address(host: str = "127.0.0.1") -> str:
    """Give an address at which nothing listens, and which no other call gives while this process lives.

    A port is claimed by holding the one after it, so that processes side by side never choose the same.
    """
    for port in _PORTS:
        claim = socket.socket()
        try:
            claim.bind(("127.0.0.1", port + 1))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return f"{host}:{port}"
    raise RuntimeError(f"No port from {_PORTS.start} to {_PORTS.stop} is free.")
