import socket
import subprocess
import sys
from pathlib import Path

from deploy.testcluster.ports import free_address


def test_a_daemons_port_is_given_neither_to_a_connection_nor_to_another_process():
    ours = [free_address() for _ in range(3)]
    program = "from deploy.testcluster.ports import free_address; print(free_address())"
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2], text=True)
    ports = {int(address.partition(":")[2]) for address in [*ours, theirs]}
    assert len(ports) == 4
    lowest_for_connections = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    assert max(ports) < lowest_for_connections
    socket.create_server(("127.0.0.1", int(ours[0].partition(":")[2]))).close()
