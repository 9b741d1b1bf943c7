"""The micro-batch that `fit` chooses for a batch size."""

import pytest
from torch import nn

from sparkdl_sync.api.own_model import configured
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from tests import inline
from tests.support import weights_of
from tests.tables import fit_locally


@pytest.mark.parametrize(("batch", "micro"), [(7, 7), (32, 32), (48, 48), (100, 50), (106, 53), (256, 32), (257, 257)])
def test_a_pass_has_at_least_32_rows_or_the_whole_batch(batch, micro, tmp_path):
    config, _ = configured(nn.Linear(3, 2), {}, {"batch_size": batch}, RunFolder(locate(tmp_path)))
    assert config.micro_batch == micro


def test_a_run_that_began_with_a_smaller_one_resumes_with_the_same_call(fit, table, tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2))
    whole = fit(model, "whole", batch_size=34, micro_batch=17)
    fit(model, batch_size=34, micro_batch=17, max_steps=1)
    resumed = fit_locally(
        model, table, tmp_path / "run", gangs=inline.in_this_process, exact=True, epochs=2, batch_size=34
    )
    assert weights_of(resumed) == weights_of(whole)
