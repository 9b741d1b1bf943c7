"""What a third party on the network between two hosts can see and do."""

import contextlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from deploy.namespaces import SpreadLauncher
from deploy.sparkless import Call
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.driver.doctor import doctor, plan_doctor
from sparkdl_sync.engine.comm.certificates import Certificate, path_of
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.messages import TrafficKnown, WriteRequest
from sparkdl_sync.runs.traffic import Site
from sparkdl_sync.worker.entries import joined
from tests.support import wait_until

MARK = b"a marked tensor."
PRINTED = "a printed line"


class TwoHosts(SpreadLauncher):
    def __init__(self, network, hosts=(2, 3), site=None):
        super().__init__(network, hosts)
        self.site = site or Site()

    def launch(self, spec):
        self.hub = spec.hub
        return super().launch(spec)


def sum_a_marked_tensor(backend, placement, send):
    """The others add zeros, so the mark crosses the network as it is."""
    marked = torch.frombuffer(bytearray(MARK * 10_000), dtype=torch.float32)
    with joined(placement, backend, send, shared_memory=True) as collective:
        total = marked.clone() if collective.rank == 0 else torch.zeros_like(marked)
        collective.start_sum(total, "marked").wait()
        print(PRINTED)
        return torch.equal(total, marked)


@pytest.mark.parametrize(("backend", "gradients"), [("horovod", "encrypted"), ("torch", "clear")])
def test_a_capture_holds_only_what_the_gang_says_is_in_clear(network, backend, gradients):
    messages = []
    with network.on(1), network.captured(2) as packets:
        launcher = TwoHosts(network)
        assert run_gang(launcher, Call(sum_a_marked_tensor, backend), messages.append) == [True, True]
    assert len(packets) > len(MARK) * 10_000
    assert TrafficKnown("local", "encrypted", gradients) in messages
    assert (MARK in packets) == (gradients == "clear")
    key_line = launcher.hub.certificate.pem.splitlines()[-3]
    assert [text for text in (launcher.hub.secret.encode(), key_line, PRINTED.encode()) if text in packets] == []


def join_after_the_strangers(_, placement, send):
    import horovod.torch as hvd

    if placement.rank_info.rank == 1:
        send(WriteRequest())  # This waits for the driver, while the first worker listens for its peer.
    with joined(placement, "horovod", send):
        # Far more than the sockets hold, in both directions at once.
        gathered = hvd.allgather(torch.full((1, 10_000_000), float(hvd.rank())))
        return gathered.mean(1).tolist()


def what_a_stranger_hears(connection, request, how):
    """Make a request without the gang's certificate, and give all that comes back."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    if how == "with another certificate":
        with Certificate.new().as_file() as file:
            tls.load_cert_chain(path_of(file))
    with contextlib.suppress(ssl.SSLError, ConnectionError), contextlib.ExitStack() as stack:
        stack.enter_context(connection)
        if how.startswith("with"):
            connection = stack.enter_context(tls.wrap_socket(connection))
        connection.sendall(b"\x16" if how == "stalled" else request)
        return connection.recv(1000)
    return b""


def test_strangers_are_turned_away_by_the_driver_and_by_a_worker_and_the_run_goes_on(network):
    heard = []

    def call_as_strangers(message):
        if isinstance(message, WriteRequest):
            request = f"PUT /{launcher.hub.secret}/backend HTTP/1.0\r\n\r\n".encode()
            for address in [(launcher.hub.host, launcher.hub.port), *wait_until(lambda: network.listening(2))]:
                for how in ("stalled", "in clear", "without a certificate", "with another certificate"):
                    connection = socket.create_connection(address, timeout=120)
                    heard.append(pool.submit(what_a_stranger_hears, connection, request, how))

    with network.on(1), ThreadPoolExecutor(8) as pool:
        launcher = TwoHosts(network)
        assert run_gang(launcher, Call(join_after_the_strangers), call_as_strangers) == [[0, 1]] * 2
    alert = b"\x15\x03"  # TLS may answer a request in clear with one.
    assert [reply.result()[:2] in (b"", alert) for reply in heard] == [True] * 8


@pytest.mark.parametrize(
    ("hosts", "backend", "gradients"),
    [((2, 3), "auto", "encrypted"), ((2, 2), "torch", "local"), ((2, 3), "torch", None)],
)
def test_where_the_site_demands_encryption_nothing_crosses_hosts_in_clear(network, hosts, backend, gradients):
    launcher = TwoHosts(network, hosts, Site("encrypted", demanded_by="spark.ssl.enabled"))
    refusal = pytest.raises(UsageError, match=r"\(spark\.ssl\.enabled\).*spark\.sparkdl\.allowUnencrypted=true")
    with network.on(1), contextlib.nullcontext() if gradients else refusal:
        facts = doctor(plan_doctor(2, backend, "cpu"), backend, [], lambda _: contextlib.nullcontext(launcher))
        assert facts["traffic"] == {"spark": "encrypted", "rendezvous": "encrypted", "gradients": gradients}
