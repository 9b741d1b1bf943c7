"""Programs after public reports of silently wrong results with other tools."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from tests.tables import write_frame, write_table


def hooked():
    model = nn.Linear(3, 2)
    model.weight.register_hook(torch.zeros_like)
    return model


class AuxiliaryFirst(nn.Linear):
    def forward(self, x):
        return super().forward(x).chunk(2, 1)


def of_two_heads(heads, labels):
    return 0.3 * functional.cross_entropy(heads[0], labels) + functional.cross_entropy(heads[1], labels)


def of_a_slice(outputs, labels):
    return functional.cross_entropy(outputs[:, :2], labels) + outputs[:, 2:].square().mean()


class LearntScale(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def forward(self, outputs, labels):
        return functional.mse_loss(outputs, labels) / self.log_variance.exp() + self.log_variance


def across_rows():
    return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.TransformerEncoderLayer(3, 1, 4), nn.Flatten(), nn.Linear(3, 2))


@pytest.mark.parametrize(
    ("model", "parts", "refusal", "mend"),
    [
        (hooked, {}, "weight has a hook on its gradient", None),
        (AuxiliaryFirst(3, 4), {"loss": of_two_heads}, "counts a later one for more", {"outputs": "logits"}),
        (nn.Linear(3, 4), {"loss": of_a_slice}, "above all others", {"outputs": "values"}),
        (nn.Linear(3, 1), {"loss": LearntScale()}, "has parameters", {"loss": LearntScale().requires_grad_(False)}),
        (across_rows, {}, "depend on the other rows", {"allow": "row_mixing"}),
        (nn.Linear(3, 2), {"transform": lambda x: x - x.mean(0)}, "depend on the other rows", None),
        (nn.Linear(3, 2), {"loss": nn.NLLLoss()}, "takes log-probabilities", {"loss": nn.CrossEntropyLoss()}),
    ],
    ids=["a hook", "auxiliary head first", "a slice", "a learnt loss", "batch_first", "a batch's mean", "no softmax"],
)
def test_it_is_refused_with_a_line_that_works(model, parts, refusal, mend, fit):
    with pytest.raises(sds.UsageError, match=refusal):
        fit(model, **parts)
    assert mend is None or fit(model, max_steps=1, **parts | mend).status["step"] == 1


def test_cumulative_logits_of_grades_are_predicted_as_they_are(fit, rows, tmp_path):
    def ordinal(logits, grades):
        return functional.binary_cross_entropy_with_logits(logits, (grades.view(-1, 1) > torch.arange(3)).float())

    options = {"data": write_table(tmp_path / "grades", rows[0], torch.arange(48) % 4), "loss": ordinal}
    with pytest.raises(sds.UsageError, match='outputs="values"'):
        fit(nn.Linear(3, 3), **options)
    run = fit(nn.Linear(3, 3), outputs="values", **options)
    scored = run.transform(pd.DataFrame({"x": rows[0].tolist()}))
    np.testing.assert_allclose(np.stack(scored.prediction), run.model(rows[0]).detach(), atol=1e-6)


def test_a_model_whose_step_scales_its_inputs_trains_and_does_not_score_raw_rows(fit, rows, tmp_path):
    frame = pd.DataFrame({"x": rows[0].tolist(), "y": [["no", "yes"][label] for label in rows[1]]})
    data = write_frame(tmp_path / "named", frame, features=["x"], label="y")
    run = fit(
        nn.Linear(3, 2),
        data=data,
        step=lambda model, batch: functional.cross_entropy(model(batch["x"] - 5), batch["label"]),
    )
    assert "val_top1" not in run.metrics
    with pytest.raises(sds.UsageError, match="the step changes the inputs"):
        run.transform(frame)


class Cutting(nn.Linear):
    def forward(self, x, x_mask):
        if x.shape[1] > 12:
            x = x[:, :12]
        return super().forward(x.sum(1, keepdim=True))


def test_a_branch_on_a_length_that_no_row_has_is_not_exported_to_onnx(fit, tmp_path):
    frame = pd.DataFrame({"x": [[1.0] * (2 + n % 5) for n in range(48)], "y": np.arange(48) / 7})
    run = fit(Cutting(1, 1), data=write_frame(tmp_path / "ragged", frame, features={"x": "x"}, label="y"))
    with pytest.raises(sds.SparkdlError, match="branches on its inputs"):
        run.export(tmp_path / "model.onnx")
