import threading

import pyarrow as pa
import pytest
import torch
from torch.backends import cudnn

from sparkdl_sync.serving.predictor import Predictor, _without_tf32

CPU = torch.device("cpu")


def test_decoding_threads_work_side_by_side_and_change_no_score(exact_run, source):
    rows = [file.read_bytes() for file in sorted(source.glob("train/*/*"))][:147] + [b"not an image"] * 3
    batches = [{"image": pa.array(rows[start : start + 25])} for start in range(0, 150, 25)]
    parallel = Predictor(exact_run._exported, CPU, loading_threads=3)
    together = threading.Barrier(3)
    load = parallel._window

    def meet_and_load(*arguments):
        together.wait(20)
        return load(*arguments)

    parallel._window = meet_and_load
    assert list(parallel.predict(batches)) == list(Predictor(exact_run._exported, CPU).predict(batches))


@pytest.fixture
def switches():
    yield lambda: (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    cudnn.allow_tf32 = True


def test_a_process_that_uses_torchs_newer_switch_for_tf32_can_score(exact_run, source, switches):
    predictor = Predictor(exact_run._exported, CPU)
    cells = {"image": pa.array([next(source.glob("train/*/*")).read_bytes()])}
    expected = predictor(cells)
    cudnn.conv.fp32_precision = "ieee"
    assert predictor(cells) == expected
    with _without_tf32(torch.device("cuda")):
        assert switches() == ("ieee", "ieee")
    assert switches() == ("ieee", "tf32")


def test_a_gpu_scores_without_tf32_and_the_older_switch_stays_readable(switches):
    with _without_tf32(torch.device("cuda")):
        assert "tf32" not in switches()
        assert not cudnn.allow_tf32
    assert (switches(), cudnn.allow_tf32) == (("tf32", "tf32"), True)
