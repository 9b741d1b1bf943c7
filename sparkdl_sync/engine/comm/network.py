"""Which interface the workers use, and on which ports we listen."""

from __future__ import annotations

import errno
import fnmatch
import re
import socket

import psutil

from sparkdl_sync.errors import UsageError

INTERFACE = "spark.sparkdl.interface"
PORTS = "spark.sparkdl.ports"
ANY_PORT = range(1)


def parse_ports(text: str | None) -> range:
    """Read a range of ports, such as 41000-41099. No text means any port."""
    if not text:
        return ANY_PORT
    match = re.fullmatch(r"\s*(\d{1,5})\s*(?:[-:]\s*(\d{1,5})\s*)?", text)
    ports = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not ports or ports[0] < 1 or ports[-1] > 65535:
        raise UsageError(f"{PORTS} is '{text}'; use a range of ports, such as 41000-41099.")
    return ports


def listen(address: str, ports: range, backlog: int = 128) -> socket.socket:
    """Listen on the first free port of a range."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    for port in ports:
        try:
            return socket.create_server((address, port), family=family, backlog=backlog)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise UsageError(
                    f"Cannot listen on {address}, port {port}: {error.strerror}. "
                    f"Check spark.driver.bindAddress and {PORTS}."
                ) from None
    raise UsageError(f"Every port from {ports[0]} to {ports[-1]} is in use on {address}. Widen {PORTS}.")


def choose_interface(routed_address: str, wanted: str | None) -> tuple[str, str]:
    """Give an interface's name and address: the first that matches `wanted`, or else the one with the route."""
    known = [
        (name, entry.address.partition("%")[0])
        for name, entries in psutil.net_if_addrs().items()
        for entry in sorted(entries, key=lambda entry: entry.family)
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    if wanted:
        matches = [pair for pattern in wanted.split(",") for pair in known if fnmatch.fnmatch(pair[0], pattern.strip())]
    else:
        matches = [pair for pair in known if pair[1] == routed_address]
    if not matches:
        fault = f"matches '{wanted}'" if wanted else f"has {routed_address}, the address that reaches the driver"
        names = ", ".join(dict.fromkeys(name for name, _ in known))
        raise UsageError(f"No network interface of {socket.gethostname()} {fault}. Set {INTERFACE} to one of: {names}.")
    return matches[0]
