"""A user's program: its own model, and the calls that make each pinned run.

Each pinned release keeps a copy of this file, and the tests use that copy. So a change here affects only later ones.
"""

import datetime
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import to_tensor

import sparkdl_sync as sds

COMMON = {"device": "cpu", "backend": "torch", "exact": True, "seed": 3, "checkpoint.keep": 1}
SIZES = {"batch_size": 16, "micro_batch": 8}
WORDS = ("good", "bad", "fine", "dull", "film", "plot")
LOGGED = "closeness"


class Net(nn.Module):
    def __init__(self, inputs=48, outputs=3):
        super().__init__()
        self.hidden = nn.Linear(inputs, 24, bias=False)
        self.norm = nn.BatchNorm1d(24)
        self.out = nn.Linear(24, outputs)

    def forward(self, x):
        return self.out(self.norm(self.hidden(x.flatten(1))).tanh())


class LitNet(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return functional.cross_entropy(self(images), labels)

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_acc", (self(images).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return adam(self.parameters())


class Shops(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.shops = nn.Embedding(sizes["shop"], 4, sparse=True)
        self.out = nn.Linear(6, 2)

    def forward(self, shop, pair):
        return self.out(torch.cat([self.shops(shop), pair], 1))


def denoise(model, batch):
    noisy = batch["pair"] + 0.1 * torch.randn_like(batch["pair"])
    loss = functional.mse_loss(model(batch["shop"], noisy), batch["pair"])
    return {"loss": loss, LOGGED: (-loss).exp()}


def table_net():
    return Net(inputs=3, outputs=2)


def small_tensor(image):
    return to_tensor(image.resize((4, 4))) - 0.5


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.002, amsgrad=True)


def confidence(outputs, labels):
    return outputs.softmax(1).max(1).values.mean()


def table(spark):
    """120 rows, whose label depends on both of the features."""
    rows = []
    for number in range(120):
        size = (number * 37 % 101) / 50 - 1
        pair = [(number * 11 % 23) / 11 - 1, (number * 7 % 19) / 9 - 1]
        rows.append((number, size, pair, "up" if size + pair[0] > 0 else "down"))
    return spark.createDataFrame(rows, ["number", "size", "pair", "side"])


def typed_table(spark):
    """The rows of `table` with a category, a date and a text added, and with some nulls."""
    rows = []
    for number, size, pair, side in table(spark).collect():
        day = datetime.date(2024, 1, 1) + datetime.timedelta(days=number * 5 % 83)
        review = " ".join([WORDS[side == "down"], *WORDS[2 : 2 + number % 5]])
        rows.append((number, size if number % 9 else None, pair, f"shop {number % 5}", day, review, side))
    return spark.createDataFrame(
        rows, "number long, size double, pair array<double>, shop string, day date, review string, side string"
    )


def frame_of(name, spark):
    """The DataFrame that a run learns from, or None for a run on the photographs."""
    kind = name.rpartition("-")[0]
    if kind == "table":
        return table(spark)
    return typed_table(spark) if kind in ("tabular", "text", "step") else None


def calls(weights):
    """For each run, the first argument of `fit` and its settings. `weights` is the file that is fine-tuned.

    The text encoder lies beside it.
    """
    built_in = {"lr.base": 0.02}
    tuned = {"model": "test_efficientnet", "finetune.weights": weights, "image.size": 32}
    own = {"optimizer": adam, "transform": small_tensor, "metrics": {"confidence": confidence}}
    columns = {"features": ["size", "pair"], "label": "side"}
    tabular = {"features": ["size", "pair", "shop", "day"], "label": "side", "min_steps": 1}
    encoder = str(Path(weights).with_name("encoder"))
    text = {"model": encoder, "features": "review", "label": "side", "min_steps": 1, "lr.base": 0.001}
    step = {"features": {"shop": sds.Category("shop"), "pair": "pair"}, "step": denoise, "ema": 0.9}
    runs = {
        "built-in-finished": ("small-images", built_in | {"epochs": 2}),
        "built-in-half": ("small-images", built_in | {"epochs": 3}),
        "finetune-finished": ("finetune", tuned | {"epochs": 2}),
        "finetune-half": ("finetune", tuned | {"epochs": 3}),
        "own-finished": (Net, own | {"epochs": 2}),
        "own-half": (Net, own | {"epochs": 3, "compression": "powersgd", "compression_rank": 2}),
        "table-half": (table_net, columns | {"epochs": 3}),
        "lightning-finished": (LitNet, {"transform": small_tensor, "epochs": 2}),
        "lightning-half": (LitNet, {"transform": small_tensor, "epochs": 3}),
        "tabular-finished": ("tabular", tabular | {"epochs": 2}),
        "tabular-half": ("tabular", tabular | {"epochs": 1}),
        "text-finished": ("finetune-text", text | {"epochs": 2}),
        "text-half": ("finetune-text", text | {"epochs": 1}),
        "step-finished": (Shops, step | {"epochs": 2}),
        "step-half": (Shops, step | {"epochs": 2}),
    }
    return {name: (first, COMMON | SIZES | settings) for name, (first, settings) in runs.items()}


def sweep_words(weights, data, out):
    """The command of a sweep in which one case finishes and the other diverges."""
    settings = calls(weights)["finetune-finished"][1]
    pairs = [f"{name}={value}" for name, value in settings.items()]
    return ["sweep", "finetune", *pairs, "--vary", "lr.base=0.01,1e30", "--data", str(data), "--out", str(out)]
