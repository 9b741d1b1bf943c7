from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.cluster.launch.recovery import Suspects
from sparkdl_sync.errors import GpuError, WorkerLostError
from tests.cluster.launch.messages import findings

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


class Executors:
    """The part of a launcher that leaves executors out."""

    def __init__(self, *, has_room):
        self.has_room = has_room
        self.left_out = []

    def leave_out(self, executor, *, must_have_room):
        if must_have_room and not self.has_room:
            return False
        self.left_out.append(executor)
        return True


def gang_of(workers, *, has_room=True):
    launcher = Executors(has_room=has_room)
    suspects = Suspects(launcher)
    suspects.see([findings(f"node{rank}", [f"GPU-{rank}"], executor=f"e{rank}") for rank in range(workers)])
    return suspects, launcher


def crash(rank, text="was killed by SIGSEGV"):
    return WorkerLostError(text, rank, crashed=True)


def test_an_executor_is_left_out_and_named_at_its_second_crash_within_an_hour():
    suspects, launcher = gang_of(4)
    times = [(1, 0), (2, 10), (1, 3601), (1, 3700)]
    assert [suspects.blame(crash(rank), now) for rank, now in times] == [False, False, False, True]
    assert launcher.left_out == ["e1"]
    assert "executor e1 on node1, with the GPU GPU-1" in suspects.summary()


def test_only_a_fault_of_the_hardware_is_worth_waiting_for_another_executor():
    suspects, launcher = gang_of(3, has_room=False)
    for error in (crash(0), crash(0), crash(1, ECC), crash(1, ECC), GpuError("torch cannot use it", 2)):
        suspects.blame(error, 0)
    assert launcher.left_out == ["e1", "e2"]


@given(st.sampled_from([(4, 2), (32, 2), (256, 16)]), st.randoms(use_true_random=True))
def test_a_bug_that_crashes_everywhere_costs_only_a_few_executors(sizes, chance):
    workers, most = sizes
    suspects, launcher = gang_of(workers)
    for _ in range(workers * 3):
        suspects.blame(crash(chance.randrange(workers)), 0)
    assert len(launcher.left_out) == most
