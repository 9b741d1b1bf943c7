"""A row on which a user's model raises is found, and the other rows are still scored."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparkdl_sync.errors import SparkdlError
from sparkdl_sync.serving.row_errors import apply_by_halves, check_lookups


@given(st.lists(st.integers(-2, 2), min_size=1, max_size=30))
def test_only_the_rows_that_raise_get_an_error(rows):
    results = apply_by_halves(lambda batch: [1 / row for row in batch], rows)
    found = [type(result) if isinstance(result, Exception) else result for result in results]
    assert found == [1 / row if row else ZeroDivisionError for row in rows]


def test_one_bad_row_in_1024_costs_two_calls_for_each_halving():
    sizes = []
    apply_by_halves(lambda batch: sizes.append(len(batch)) or [1 / row for row in batch], range(1024))
    assert len(sizes) == 1 + 2 * 10 + 1


def test_a_model_that_squeezes_its_output_still_scores_the_neighbour_of_a_bad_row():
    table = nn.Embedding.from_pretrained(torch.tensor([[5.0]]))
    good, bad = apply_by_halves(lambda ids: table(torch.tensor(ids)).squeeze().tolist(), [0, 1])
    assert (good, type(bad)) == (5.0, IndexError)


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (MemoryError(), MemoryError),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RuntimeError),
        (RuntimeError("CUDA error: device-side assert triggered"), SparkdlError),
    ],
)
def test_a_fault_of_the_machine_is_not_blamed_on_a_row(error, raised):
    def fail(_):
        raise error

    with pytest.raises(raised):
        apply_by_halves(fail, [1, 2])


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("unseen", [-1, 10])
def test_an_unseen_id_is_named_before_the_lookup_runs(kind, unseen):
    model = nn.Sequential(kind(10, 2))
    known = torch.tensor([[0, 9]])
    expected = model(known)
    check_lookups(model)
    assert torch.equal(model(known), expected)
    with pytest.raises(IndexError, match=f"the id {unseen} is not in an embedding of the ids 0 to 9"):
        model(torch.tensor([[0, unseen]]))
