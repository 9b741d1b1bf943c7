import sys

import pytest
import torch
from torch import nn

import sparkdl_sync as sds
from tests import inline
from tests.tables import fit_locally, write_table


def test_export_names_the_extra_that_a_format_lacks(exact_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(sds.UsageError, match=r"needs onnxscript. Install it: pip install 'sparkdl-sync\[onnx\]'"):
        exact_run.export(tmp_path / "model.onnx")


def test_export_leaves_a_strangers_file_alone(exact_run, tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch")
    with pytest.raises(sds.UsageError, match="is not an export that sparkdl-sync wrote"):
        exact_run.export(tmp_path / "model.onnx", overwrite=True)


def test_an_export_that_differs_from_the_run_is_not_written(tmp_path):
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.rand_like(x)

    table = write_table(tmp_path / "table", torch.arange(8.0)[:, None], torch.arange(8) / 3)
    run = fit_locally(Noisy(1, 1), table, tmp_path / "run", gangs=inline.in_this_process, epochs=1, batch_size=8)
    with pytest.raises(sds.SparkdlError, match="The export differs from the run by"):
        run.export(tmp_path / "model.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "table"]
