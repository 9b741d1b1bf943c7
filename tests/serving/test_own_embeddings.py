"""The embedding of a user's own model is the one that it makes, or what its head reads. Otherwise it is asked for."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds

pytestmark = pytest.mark.usefixtures("without_spark")
X = torch.randn(12, 6, generator=torch.Generator().manual_seed(0))
FRAME = pd.DataFrame({"x": list(X.numpy()), "label": (X[:, 0] > 0).tolist()})


class SentenceTransformer(nn.Module):
    """Gives its result as the library's class does."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Linear(2, 4)

    def forward(self, features):
        return features | {"sentence_embedding": self.tokens(features["x"].view(-1, 3, 2)).mean(1)}


class Net(nn.Module):
    def __init__(self, apply):
        super().__init__()
        self.body = nn.Linear(6, 4)
        self.head = nn.Linear(4, 2)
        self.sentences = SentenceTransformer()
        self.computed = apply

    def embedded(self, x):
        return self.sentences({"x": x})["sentence_embedding"]

    def forward(self, x):
        return self.computed(self, x)


def trained(apply, run, *, has_label=False):
    def step(model, batch):
        returned = model(batch["x"])
        return (returned["embedding"] if isinstance(returned, dict) else returned)[:, 0].square().mean()

    data = FRAME if has_label else FRAME[["x"]]
    options = {} if has_label else {"step": step}
    return sds.fit(Net(apply), data=data, val_data=data, features={"x": "x"}, run=run, max_steps=1, **options)


def assert_embeds(run, expected, **options):
    embedded = run.transform(FRAME, "embedding", **options)
    np.testing.assert_allclose(np.stack(embedded.embedding), expected.detach(), atol=1e-6)


@pytest.mark.parametrize(
    "apply",
    [
        lambda net, x: functional.normalize(net.head(net.body(x))),
        lambda net, x: net.embedded(x),
        lambda net, x: (vector := net.body(x), net.head(vector))[0],
        lambda net, x: {"scores": net.head(net.body(x)), "embedding": net.body(x)},
    ],
    ids=["normalised", "pooled", "beside an unused head", "named"],
)
def test_a_model_that_makes_an_embedding_gives_that(apply, tmp_path):
    run = trained(apply, tmp_path)
    returned = run.model(X)
    assert_embeds(run, returned["embedding"] if isinstance(returned, dict) else returned)


def test_a_classifier_gives_the_embedding_of_its_sentence_encoder(tmp_path):
    run = trained(lambda net, x: net.head(net.embedded(x).relu()), tmp_path, has_label=True)
    assert_embeds(run, run.model.embedded(X))


def test_a_model_of_pairs_has_no_single_embedding(tmp_path):
    run = trained(lambda net, x: net.head(net.embedded(x) * net.embedded(-x)), tmp_path, has_label=True)
    with pytest.raises(sds.SparkdlError, match="applies sentences to several inputs"):
        run.transform(FRAME, "embedding")


def test_a_last_layer_that_may_be_a_head_or_a_projection_is_asked_about(tmp_path):
    run = trained(lambda net, x: net.head(net.body(x).relu()), tmp_path)
    with pytest.raises(sds.SparkdlError, match=r'layer="".*layer="input:head"'):
        run.transform(FRAME, "embedding")
    assert_embeds(run, run.model(X), layer="")
    assert_embeds(run, run.model.body(X).relu(), layer="input:head")
