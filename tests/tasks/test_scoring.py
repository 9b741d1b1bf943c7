import threading

import pytest
import torch
from torch.backends import cudnn

from sparkdl_sync.serving.export import read_exported
from sparkdl_sync.serving.scoring import Scorer, _without_tf32
from sparkdl_sync.storage import locate


def test_decoding_threads_work_side_by_side_and_change_no_score(exact_run, source):
    exported, cpu = read_exported(locate(exact_run) / "model"), torch.device("cpu")
    rows = [file.read_bytes() for file in sorted(source.glob("train/*/*"))][:147] + [b"not an image"] * 3
    parallel, together = Scorer(exported, cpu, decoding_threads=3), threading.Barrier(3)
    load = parallel._load

    def meet_and_load(*arguments):
        together.wait(20)
        return load(*arguments)

    parallel._load = meet_and_load
    assert parallel.score(rows) == Scorer(exported, cpu).score(rows)


@pytest.fixture
def switches():
    yield lambda: (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    cudnn.allow_tf32 = True


def test_a_process_that_uses_torchs_newer_switch_for_tf32_can_score(exact_run, source, switches):
    scorer = Scorer(read_exported(locate(exact_run) / "model"), torch.device("cpu"))
    rows = [next(source.glob("train/*/*")).read_bytes()]
    expected = scorer.score(rows)
    cudnn.conv.fp32_precision = "ieee"
    assert scorer.score(rows) == expected
    with _without_tf32(torch.device("cuda")):
        assert switches() == ("ieee", "ieee")
    assert switches() == ("ieee", "tf32")


def test_a_gpu_scores_without_tf32_and_the_older_switch_stays_readable(switches):
    with _without_tf32(torch.device("cuda")):
        assert "tf32" not in switches()
        assert not cudnn.allow_tf32
    assert (switches(), cudnn.allow_tf32) == (("tf32", "tf32"), True)
