"""What a LightningModule logs, and the batches that it skips, against Lightning's own Trainer."""

import copy

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from tests.support import plain_processes


class Logging(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(3, 2)
        self.auroc = torchmetrics.AUROC("binary")
        self.scores = torchmetrics.MetricCollection(
            {"macro_f1": torchmetrics.F1Score("multiclass", num_classes=2, average="macro")}
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return functional.cross_entropy(self(batch[0]), batch[1].long()) if batch_idx == 1 else None

    def validation_step(self, batch, batch_idx):
        x, y = batch[0], batch[1].long()
        logits = self(x)
        self.log("val_loss", 1000 + logits.square().mean().item())
        self.auroc.update(logits.softmax(1)[:, 1], y)
        self.log("val_auroc", self.auroc)
        self.scores.update(logits, y)
        self.log_dict(self.scores)
        found = (x[:, 0] > 0)[y == 1]
        self.log("val_found", found.sum() / max(len(found), 1), batch_size=len(found))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


@pytest.mark.parametrize("workers", [1, 2])
def test_logged_values_are_the_trainers(workers, fit, rows, tmp_path):
    run = fit(Logging(), **{"workers": 2, "gangs": plain_processes} if workers == 2 else {})
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": tmp_path}
    loader = DataLoader(TensorDataset(*rows), 16)
    (theirs,) = lightning.Trainer(accelerator="cpu", **quiet).validate(copy.deepcopy(run.model), loader, verbose=False)
    theirs["val_macro_f1"] = theirs.pop("macro_f1")
    assert len(theirs) == 4
    assert {name: run.metrics[name] for name in theirs} == pytest.approx(theirs, rel=1e-6)


def test_a_skipped_batch_changes_no_weight(fit):
    model = Logging()
    weights = [fit(model, max_steps=steps).model.net.weight for steps in (1, 2, 3)]
    assert [torch.equal(weights[0], model.net.weight), torch.equal(weights[1], weights[0])] == [True, False]
    assert torch.equal(weights[2], weights[1])
