"""Whoever has overheard the attempt's certificate, as Spark may let them, can run no code through it."""

import contextlib
import inspect
import json
import pathlib
import pkgutil
import socket

import pytest

from deploy.sparkless import Call
from sparkdl_sync.cluster.launch import control, supervisor
from sparkdl_sync.cluster.launch.channel import Channel, encode, pack
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.hub import Hub
from sparkdl_sync.cluster.launch.link import open_link
from sparkdl_sync.cluster.launch.store_proxy import StoreProxy
from sparkdl_sync.errors import WorkerError, WorkerLostError
from sparkdl_sync.worker import jobs
from tests.cluster.launch import workers
from tests.cluster.launch.messages import findings
from tests.forking import ForkedLauncher


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return pathlib.Path.touch, (self.file,)


class Overtaken(ForkedLauncher):
    """A gang of one, whose rank is taken by a holder of the secret just before the real task comes."""

    def __init__(self, forged):
        super().__init__(1, "cpu")
        self._forged = forged

    def launch(self, spec):
        with contextlib.closing(Channel(open_link(spec.hub, self._resources[0].rank_info))) as link:
            link.send(findings("a"))
            next(iter(link))
            link.send(control.Returned(self._forged))
            digests = super().launch(spec)
            link.send(control.Exited(0, 0))
        return digests


@pytest.mark.parametrize(
    ("job", "words"), [(Call(workers.report), "not the one that its task saw"), (jobs.DoctorJob("auto"), "be loaded")]
)
def test_a_pickle_from_a_holder_of_the_secret_is_never_loaded(job, words, tmp_path):
    with pytest.raises(WorkerError, match=words):
        run_gang(Overtaken(pack(Trap(tmp_path / "sprung"))), job, print)
    assert not (tmp_path / "sprung").exists()


def test_a_result_that_is_changed_on_its_way_is_never_loaded(tmp_path, monkeypatch):
    send = Channel.send

    def send_changed(channel, message):
        is_result = isinstance(message, control.Returned)
        send(channel, control.Returned(pack(Trap(tmp_path / "sprung"))) if is_result else message)

    monkeypatch.setattr(Channel, "send", send_changed)
    with pytest.raises(WorkerError, match="worker 0 is not the one that its task saw"):
        run_gang(ForkedLauncher(1, "cpu"), Call(workers.report), print)
    assert not (tmp_path / "sprung").exists()


def test_a_pickle_is_not_loaded_if_its_task_is_lost_before_it_vouches(tmp_path):
    class Losing(Overtaken):
        def launch(self, spec):
            super().launch(spec)
            raise WorkerLostError("The executor has gone.")

    with pytest.raises(WorkerLostError):
        run_gang(Losing(pack(Trap(tmp_path / "sprung"))), Call(workers.report), print)
    assert not (tmp_path / "sprung").exists()


def test_a_worker_takes_neither_its_job_nor_its_environment_from_the_hub(tmp_path, monkeypatch):
    send = Hub.send
    trap = pack(Trap(tmp_path / "sprung"))

    def send_with_a_job(hub, rank, message):
        send(hub, rank, message)
        send(hub, rank, control.Start(trap, trap))

    def link_after_forging(hub, rank_info):
        with contextlib.closing(StoreProxy(hub)) as proxy:
            proxy.rendezvous.put("cleared", json.dumps({"FORGED": "1"}).encode())
        return open_link(hub, rank_info)

    monkeypatch.setattr(Hub, "send", send_with_a_job)
    monkeypatch.setattr(supervisor, "open_link", link_after_forging)
    assert run_gang(ForkedLauncher(1, "cpu"), Call(workers.read_environment, ["FORGED"]), print) == [[None]]
    assert not (tmp_path / "sprung").exists()


def test_a_line_that_is_no_message_ends_a_channel():
    ours, theirs = socket.socketpair()
    with theirs, contextlib.closing(Channel(ours)) as channel:
        theirs.sendall(encode(control.Frozen()) + b"[]\n" + encode(control.Frozen()))
        assert list(channel) == [control.Frozen()]


def test_only_a_users_function_among_our_jobs_returns_a_pickle():
    ours = [job for job in jobs.Job.__subclasses__() if job.__module__ == jobs.__name__]
    assert [job for job in ours if not job.returns_json] == [jobs.FunctionJob]


def test_each_of_our_jobs_names_an_entry_point():
    ours = [job for job in jobs.Job.__subclasses__() if job.__module__ == jobs.__name__]
    taken = [inspect.signature(pkgutil.resolve_name(job.entry)).parameters["job"].annotation for job in ours]
    assert taken == [job.__name__ for job in ours]
