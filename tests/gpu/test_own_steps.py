"""A user's loss, step or LightningModule, against a plain loop on the CPU. A step has all rows, so no order matters."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import texts
from tests.tables import fit_locally, write_named_table, write_table

pytestmark = pytest.mark.gpu
X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
CLASSES = X.argmax(1)
SGD = functools.partial(torch.optim.SGD, lr=0.5)
STEPS = {"batch_size": 64, "micro_batch": 16, "epochs": 3, "lr.decay_fractions": ()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_like_a_plain_loop(run, model, loss_of):
    model = copy.deepcopy(model)
    optimizer = SGD(model.parameters())
    for _ in range(STEPS["epochs"]):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict(), atol=1e-4, rtol=1e-3)


def test_a_loss_that_holds_a_tensor(tmp_path, device):
    loss = functools.partial(functional.cross_entropy, weight=torch.tensor([1.0, 5.0, 2.0]))
    model, table = nn.Linear(3, 3), write_table(tmp_path / "data", X, CLASSES)
    run = fit_locally(model, table, tmp_path / "run", {"loss": loss, "optimizer": SGD}, device=device, **STEPS)
    assert_like_a_plain_loop(run, model, lambda model: loss(model(X), CLASSES))


def test_a_step_that_calls_a_teacher_from_its_closure(tmp_path, device):
    teacher = nn.Sequential(nn.Linear(3, 2), nn.Tanh()).eval()

    def distil(model, batch):
        with torch.no_grad():
            taught = teacher(batch["x"])
        return functional.mse_loss(model(batch["x"]), taught)

    model, table = nn.Linear(3, 2), write_named_table(tmp_path / "data", x=X)
    run = fit_locally(model, table, tmp_path / "run", {"step": distil, "optimizer": SGD}, device=device, **STEPS)
    assert_like_a_plain_loop(run, model, lambda model: distil(model, {"x": X}))


def test_a_step_with_bce_learns_in_bfloat16(tmp_path, device):
    def step(model, batch):
        return functional.binary_cross_entropy(model(batch["x"])[:, 0], batch["label"].float())

    model = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid())
    table = write_named_table(tmp_path / "data", x=X, label=(X[:, 0] > 0).long())
    settings = {"device": device, "precision": "bfloat16", "lr": 0.3, "batch_size": 32, "epochs": 20}
    run = fit_locally(model, table, tmp_path / "run", {"step": step}, **settings)
    assert run.metrics["val_top1"] > 0.95


def test_a_lightning_module_with_a_frozen_backbone_and_a_metric(tmp_path, device):
    lightning = pytest.importorskip("lightning")
    torchmetrics = pytest.importorskip("torchmetrics")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8)).requires_grad_(False).eval()
            self.head = nn.Linear(8, 3)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

        def forward(self, x):
            return self.head(self.backbone(x))

        def training_step(self, batch):
            return functional.cross_entropy(self(batch["x"]), batch["label"].to(self.device))

        def validation_step(self, batch):
            self.log("val_acc", self.accuracy(self(batch["x"]), batch["label"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.5)

    model, table = Classifier(), write_named_table(tmp_path / "data", x=X, label=CLASSES)
    run = fit_locally(model, table, tmp_path / "run", device=device, **STEPS)
    assert_like_a_plain_loop(run, model, lambda model: functional.cross_entropy(model(X), CLASSES))
    assert run.metrics["val_acc"] == pytest.approx((run.model(X).argmax(1) == CLASSES).float().mean().item())


def test_lora_on_a_loaded_language_model_resumes_and_asks_the_hub_for_no_kernels(tmp_path, device, monkeypatch):
    transformers = pytest.importorskip("transformers")
    peft = pytest.importorskip("peft")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def step(model, batch):
        text = batch["text"]
        return model(**text, labels=text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)).loss

    name = texts.save_model(tmp_path / "llama", transformers.AutoModelForCausalLM, "llama")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = peft.get_peft_model(loaded, peft.LoraConfig(task_type="CAUSAL_LM"))
    table = texts.write_reviews(tmp_path, name, for_recipe=False)
    fit = functools.partial(fit_locally, model, table, tmp_path / "run", {"step": step, "optimizer": SGD}, **STEPS)
    fit(device=device, max_steps=1)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(texts.REVIEWS, padding=True, return_tensors="pt")
    text = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    assert_like_a_plain_loop(fit(device=device), model, lambda model: step(model, {"text": text}))
