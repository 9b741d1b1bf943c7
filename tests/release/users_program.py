"""A user's program: its own model, and the calls that make each pinned run.

Each pinned release keeps a copy of this file, and the tests use that copy. So a change here affects only later ones.
"""

import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

COMMON = {"device": "cpu", "backend": "torch", "exact": True, "seed": 3, "checkpoint.keep": 1}
SIZES = {"batch_size": 16, "micro_batch": 8}


class Net(nn.Module):
    def __init__(self, inputs=48, outputs=3):
        super().__init__()
        self.hidden = nn.Linear(inputs, 24, bias=False)
        self.norm = nn.BatchNorm1d(24)
        self.out = nn.Linear(24, outputs)

    def forward(self, x):
        return self.out(self.norm(self.hidden(x.flatten(1))).tanh())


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


def calls(weights):
    """For each run, the first argument of `fit` and its settings. `weights` is the file that is fine-tuned."""
    built_in = {"lr.base": 0.02}
    tuned = {"model": "test_efficientnet", "finetune.weights": weights, "image.size": 32}
    own = {"optimizer": adam, "transform": small_tensor, "metrics": {"confidence": confidence}}
    columns = {"features": ["size", "pair"], "label": "side"}
    runs = {
        "built-in-finished": ("small-images", built_in | {"epochs": 2}),
        "built-in-half": ("small-images", built_in | {"epochs": 3}),
        "finetune-finished": ("finetune", tuned | {"epochs": 2}),
        "finetune-half": ("finetune", tuned | {"epochs": 3}),
        "own-finished": (Net, own | {"epochs": 2}),
        "own-half": (Net, own | {"epochs": 3, "compression": "powersgd", "compression_rank": 2}),
        "table-half": (table_net, columns | {"epochs": 3}),
    }
    return {name: (first, COMMON | SIZES | settings) for name, (first, settings) in runs.items()}


def sweep_words(weights, data, out):
    """The command of a sweep in which one case finishes and the other diverges."""
    settings = calls(weights)["finetune-finished"][1]
    pairs = [f"{name}={value}" for name, value in settings.items()]
    return ["sweep", "finetune", *pairs, "--vary", "lr.base=0.01,1e30", "--data", str(data), "--out", str(out)]
