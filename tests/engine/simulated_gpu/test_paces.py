from unittest import mock

import torch

from sparkdl_sync.engine.paces import Paces


class OnGpu(torch.Tensor):
    is_cuda = True


def test_the_host_reads_the_paces_of_the_step_before_and_waits_for_no_later_work():
    sums = torch.zeros(2).as_subclass(OnGpu)
    events = [mock.Mock() for _ in range(3)]
    stream = mock.Mock(**{"record_event.side_effect": events})
    paces = Paces(sums, 1)
    read = []
    with (
        mock.patch.multiple(torch.cuda, current_stream=lambda: stream, Event=mock.DEFAULT),
        mock.patch.object(torch, "empty", lambda length, pin_memory: torch.zeros(length)),
    ):
        for seconds in (1, 2, 3):
            paces.offer(seconds)
            read.append(paces.read())
    assert read == [[], [0, 1], [0, 2]]
    assert [event.synchronize.call_count for event in events] == [1, 1, 0]
