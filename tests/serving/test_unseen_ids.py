"""An id that a user's embedding lacks spoils only its own row."""

import pandas as pd
import pytest
import torch
from torch import nn

import sparkdl_sync as sds
from tests import inline
from tests.tables import fit_locally, write_table


@pytest.fixture(scope="module")
def lookup_run(tmp_path_factory):
    """A regression on an embedding of the ids 0 to 9."""

    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 1)

        def forward(self, x):
            return self.table(x[:, 0].long())

    folder = tmp_path_factory.mktemp("lookup")
    ids = torch.arange(10.0)[:, None]
    table = write_table(folder / "table", ids, ids / 4)
    run = fit_locally(Lookup(), table, folder / "run", gangs=inline.in_this_process, epochs=1, batch_size=10)
    return sds.load(run, model=Lookup)


def test_one_unseen_id_among_1000_rows_gives_999_predictions_and_one_error(lookup_run):
    frame = pd.DataFrame({"x": [[10 if n == 617 else n % 10] for n in range(1000)]})
    rows = list(lookup_run.transform(frame).itertuples())
    unseen = rows.pop(617)
    assert pd.isna(unseen.prediction)
    assert "the id 10 is not in an embedding of the ids 0 to 9" in unseen.error
    weights = lookup_run.model.table.weight[:, 0].tolist()
    assert [(row.prediction, pd.isna(row.error)) for row in rows] == [(weights[row.x[0]], True) for row in rows]
    assert len(rows) == 999


def test_a_batch_of_only_unseen_ids_does_not_fail(lookup_run):
    rows = lookup_run.transform(pd.DataFrame({"x": [[10], [11], [12]]})).itertuples()
    assert [(pd.isna(row.prediction), f"the id {row.x[0]} " in row.error) for row in rows] == [(True, True)] * 3
