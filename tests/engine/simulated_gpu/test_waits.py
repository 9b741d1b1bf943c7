"""Budgets of the operations that would make the host wait for a GPU, counted on a CPU. docs/gpus.md states them."""

import collections
import dataclasses

import pytest
import torch
from torch import nn
from transformers import AutoModel

from sparkdl_sync.columns.chat import ChatColumn
from sparkdl_sync.columns.schema import Schema, names_of
from sparkdl_sync.dataset.manifest import read_manifest
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.recipes.chat.pretrained import files as chat_files
from sparkdl_sync.recipes.text import model as text_model
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec
from tests import chats, texts
from tests.engine.simulated_gpu.pretend import Watching
from tests.row_steps import RowSteps, weighted_steps

CPU = Processor(torch.device("cpu"), torch.float32, 1)
# These read a value, or have a result whose size depends on values.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2", "_coalesce", "_to_sparse"}
BY_MASK = {"index", "index_put", "index_put_"}


def waits_in_a_step(steps):
    """Count them by name, in a step of two micro-batches."""
    counts = collections.Counter()

    def see(operation, args, kwargs, result):
        name = operation.overloadpacket.__name__
        has_mask = name in BY_MASK and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in WAITING or has_mask:
            counts[name] += 1

    steps.take(1)
    with Watching(see):
        steps.take(1)
    return counts


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))], ids=["usual", "torch's"])
def test_rows_whose_weights_all_differ_cost_no_wait(loss):
    assert waits_in_a_step(weighted_steps(CPU, loss)) == {}


def test_a_sparse_table_waits_once_in_a_micro_batch_and_once_in_a_step():
    spec = TaskSpec.for_images("abc", own=OwnParts(nn.Embedding(10, 3, sparse=True)))
    waits = waits_in_a_step(RowSteps(CPU, "custom", spec, torch.tensor([1, 1, 2, 5]), torch.tensor([0, 0, 1, 2])))
    assert 0 < waits.total() <= 2 * 1 + 1, waits


def test_text_waits_four_times_in_a_micro_batch_and_once_in_a_step(tmp_path, monkeypatch):
    data = locate(texts.write_reviews(tmp_path, texts.save_model(tmp_path / "bert", AutoModel, "bert")))
    files = encoding_files.read(data, ["tokenizer-0.json", TRANSFORMER])
    spec = dataclasses.replace(TaskSpec.of(read_manifest(data)), files=files)
    monkeypatch.setattr(text_model, "can_pack", lambda model: False)
    monkeypatch.setattr(text_model, "by_length", lambda apply, inputs, **_: apply(inputs))  # As it does on a GPU.
    mask = torch.ones(4, 6, dtype=torch.int64).tril(2)
    inputs = {"input_ids": 3 * mask, "attention_mask": mask}
    waits = waits_in_a_step(RowSteps(CPU, "finetune-text", spec, inputs, torch.tensor([0, 1, 0, 1])))
    assert 0 < waits.total() <= 2 * 4 + 1, waits


def test_a_language_model_waits_once_in_a_micro_batch(tmp_path):
    files = chat_files(chats.tiny_model(tmp_path / "llama"), locate(tmp_path))
    schema = Schema(layout="single", features=(ChatColumn(**names_of("messages", "messages", 0)),))
    spec = dataclasses.replace(TaskSpec.for_schema(schema), files=files)
    inputs = {
        "tokens": torch.arange(9),
        "places": torch.tensor([3, 8]),
        "targets": torch.tensor([5, 2]),
        "lengths": [4, 5],
    }
    waits = waits_in_a_step(RowSteps(CPU, "finetune-chat", spec, inputs, {}))
    assert waits.total() <= 2 * 1, waits
