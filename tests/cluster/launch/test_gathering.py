"""Gangs of tasks that start one by one. Threads stand for Spark's tasks, and a semaphore for a queue's slots."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from deploy.sparkless import Call
from sparkdl_sync.cluster.launch import gathering
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.gathering import Gathering
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.cluster.launch.roll_call import Arrival, await_place
from sparkdl_sync.cluster.launch.supervisor import TaskResources
from sparkdl_sync.errors import LaunchError, NoRoomError
from tests.forking import ForkedLauncher
from tests.support import wait_until


class Queue(Gathering, ForkedLauncher):
    def __init__(self, slots, workers, least=None, wait=30, on_wait=lambda: None, pause=0):
        super().__init__(workers, "cpu")
        self.wait_seconds = wait
        self.plan(Request(workers, workers, "cpu", least=least, on_wait=on_wait), workers, idle_seconds=0.5)
        self.slots = slots
        self.pause = pause
        self.running = []
        self.cancelled = threading.Event()

    def launch(self, spec):
        self.cancelled = cancelled = threading.Event()
        numbers = range(self.tasks)
        with ThreadPoolExecutor(len(numbers)) as pool:
            return dict(filter(None, pool.map(lambda number: self.task(spec, number, cancelled), numbers)))

    def task(self, spec, number, cancelled):
        time.sleep(self.pause * number)
        while not self.slots.acquire(timeout=0.02):
            if cancelled.is_set():
                return None
        self.running.append(number)
        try:
            if rank_info := await_place(spec.hub, Arrival(task=number, host="here", executor="")):
                return rank_info.rank, self._task(spec, TaskResources(rank_info, 1, (), False))
        except LaunchError:
            return None
        finally:
            self.running.remove(number)
            self.slots.release()

    def cancel(self):
        self.cancelled.set()


def places(launcher):
    return run_gang(
        launcher, Call(lambda _, placement, send: (placement.rank_info.rank, placement.rank_info.size)), print
    )


def test_tasks_that_come_one_by_one_make_one_gang():
    assert places(Queue(threading.Semaphore(3), 3, pause=0.1)) == [(0, 3), (1, 3), (2, 3)]


def test_a_second_copy_of_a_task_never_joins():
    class Speculating(Queue):
        def launch(self, spec):
            pool = ThreadPoolExecutor(5)
            attempts = [pool.submit(self.task, spec, number, self.cancelled) for number in (0, 0, 0, 1)]
            wait_until(lambda: sum(attempt.done() for attempt in attempts) == 2, 20)
            return dict(attempt.result() for attempt in attempts if attempt.done())

    assert places(Speculating(threading.Semaphore(4), 2, pause=0.3)) == [(0, 2), (1, 2)]


def test_at_its_deadline_a_gang_goes_on_with_fewer(capsys):
    assert places(Queue(threading.Semaphore(2), 4, least=1, wait=0.5)) == [(0, 2), (1, 2)]
    assert "Going on with 2 of 4 workers" in capsys.readouterr().err


def test_or_it_says_what_it_waits_for_and_ends_with_no_task_left(monkeypatch, capsys):
    monkeypatch.setattr(gathering, "SAY_SECONDS", 0.1)
    launcher = Queue(threading.Semaphore(2), 3, wait=0.5)
    with pytest.raises(NoRoomError, match="2 of 3 tasks have started"):
        places(launcher)
    assert launcher.running == []
    assert "Waiting, for up to" in capsys.readouterr().err


def test_an_interruption_frees_every_slot():
    def interrupt():
        if len(launcher.running) == 2:
            raise KeyboardInterrupt

    launcher = Queue(threading.Semaphore(2), 3, on_wait=interrupt)
    with pytest.raises(KeyboardInterrupt):
        places(launcher)
    assert launcher.running == []


def test_two_gangs_that_hold_each_others_slots_both_finish(monkeypatch):
    monkeypatch.setattr(gathering, "_PATIENCE", (0.02, 0.04))
    slots = threading.Semaphore(2)
    both = [Queue(slots, 2, pause=0.3), Queue(slots, 2, pause=0.3)]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(places, both)
        wait_until(lambda: [len(each.running) for each in both] == [1, 1], 5)
        assert list(results) == [[(0, 2), (1, 2)]] * 2
