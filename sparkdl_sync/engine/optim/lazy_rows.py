"""Lets an optimizer update only the rows of an embedding table that a step has touched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn, optim

from sparkdl_sync.engine.comm.sparse_rows import TouchedRows
from sparkdl_sync.engine.optim.built_in import AdamW, Muon, Sgd

# These update each weight from its own gradient and its own moments, which start at zero or are made at once.
_ELEMENTWISE = (
    Sgd,
    AdamW,
    Muon,  # It leaves embeddings to AdamW.
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adagrad,
    optim.RMSprop,
    optim.Adadelta,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
)


def sparse_tables(model: nn.Module) -> list[nn.Parameter]:
    """List the trained tables of the embeddings that were made with `sparse=True`."""
    layers = [layer for layer in model.modules() if isinstance(layer, (nn.Embedding, nn.EmbeddingBag)) and layer.sparse]
    weights = dict.fromkeys(layer.weight for layer in layers)
    return [weight for weight in weights if isinstance(weight, nn.Parameter) and weight.requires_grad]


def updates_rows_alone(optimizer: Any) -> bool:
    """Tell whether an optimizer can update some rows without the others. Any other gets dense gradients."""
    return type(optimizer) in (*_ELEMENTWISE, optim.SparseAdam)


@contextlib.contextmanager
def narrowed(optimizer: Any, gradients: Mapping[nn.Parameter, TouchedRows]) -> Iterator[None]:
    """Within the block, each table and its moments consist of the touched rows, and have their gradient."""
    with contextlib.ExitStack() as stack:
        for table, touched in gradients.items():
            narrow = _with_sparse_gradient if isinstance(optimizer, optim.SparseAdam) else _as_its_rows
            stack.enter_context(narrow(table, touched, optimizer.state[table]))
        yield


@contextlib.contextmanager
def _with_sparse_gradient(table: nn.Parameter, touched: TouchedRows, state: dict[str, Any]) -> Iterator[None]:
    table.grad = torch.sparse_coo_tensor(
        touched.rows[None], touched.values, table.shape, is_coalesced=True, check_invariants=False
    )
    yield
    table.grad = None


@contextlib.contextmanager
def _as_its_rows(table: nn.Parameter, touched: TouchedRows, state: dict[str, Any]) -> Iterator[None]:
    whole = table.data
    whole_moments = _moments(state)
    table.data = whole.index_select(0, touched.rows)
    table.grad = touched.values
    state.update({name: moment.index_select(0, touched.rows) for name, moment in whole_moments.items()})
    yield
    table.grad = None
    whole.index_copy_(0, touched.rows, table.data)
    table.data = whole
    for name, rows in _moments(state).items():
        state[name] = whole_moments[name] if name in whole_moments else torch.zeros_like(whole)
        state[name].index_copy_(0, touched.rows, rows)


def _moments(state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, Tensor) and value.ndim == 2}
