import threading

import torch

from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.export import read_exported
from sparkdl_sync.tasks.scoring import Scorer


def test_decoding_threads_work_side_by_side_and_change_no_score(exact_run, source):
    exported, cpu = read_exported(locate(exact_run) / "model"), torch.device("cpu")
    rows = [file.read_bytes() for file in sorted(source.glob("train/*/*"))][:147] + [b"not an image"] * 3
    parallel, together = Scorer(exported, cpu, decoding_threads=3), threading.Barrier(3)
    load, seen = parallel._load, []

    def meet_and_load(*arguments):
        together.wait(20)
        return load(*arguments)

    parallel._load = meet_and_load
    parallel._model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    assert parallel.score(rows) == Scorer(exported, cpu).score(rows)
    assert (seen, torch.backends.cudnn.allow_tf32) == ([False] * 3, True)
