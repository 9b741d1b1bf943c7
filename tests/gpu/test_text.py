"""`finetune-text` and embeddings of text, on a tiny BERT."""

import pytest
import torch

import sparkdl_sync as sds
from tests import texts
from tests.gpu.scoring import values_on
from tests.support import train_locally, weights_of

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def bert(transformers, tmp_path):
    return texts.save_model(tmp_path / "bert", transformers.AutoModel, "bert")


@pytest.fixture
def tokens(transformers, bert):
    return transformers.AutoTokenizer.from_pretrained(bert)(texts.REVIEWS, padding=True, return_tensors="pt")


def scored(model, device):
    return torch.tensor(values_on(device, model, text=texts.REVIEWS))


def test_text_is_learnt_and_gets_the_scores_of_the_library(bert, tokens, tmp_path, device):
    settings = {"model": bert, "device": device, "lr.base": 0.003, "epochs": 20, "min_steps": None}
    run = train_locally(texts.write_reviews(tmp_path, bert), tmp_path / "run", 1, "finetune-text", **settings)
    assert run.metrics["val_top1"] > 0.95
    expected = run.model(**tokens).logits.softmax(1)
    torch.testing.assert_close(scored(run, device), expected, atol=1e-5, rtol=1e-3)


def test_a_pretrained_model_embeds_as_the_library_does(transformers, bert, tokens, device):
    vectors = transformers.AutoModel.from_pretrained(bert)(**tokens).last_hidden_state
    means = [text[mask.bool()].mean(0) for text, mask in zip(vectors, tokens["attention_mask"], strict=True)]
    torch.testing.assert_close(scored(sds.Pretrained(bert), device), torch.stack(means), atol=1e-4, rtol=1e-3)


def test_an_exact_run_on_text_resumes_to_identical_weights(bert, tmp_path, device):
    data = texts.write_reviews(tmp_path, bert)

    def train(run, steps):
        settings = {"model": bert, "device": device, "exact": True, "best": None, "max_steps": steps}
        return weights_of(train_locally(data, tmp_path / run, 1, "finetune-text", **settings))

    assert train("resumed", 1) != train("resumed", 3) == train("whole", 3)
