"""Models and losses as people write them, each against a plain loop and against the bare model by every route."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import lightning
import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import sparkdl_sync as sds

pytestmark = pytest.mark.usefixtures("without_spark")

# The rows come as four micro-batches, of which the last has one.
ROWS, MICRO = 25, 8
DRAWN = torch.Generator().manual_seed(0)
X = torch.randn(ROWS, 4, generator=DRAWN)
TWO = (X[:, 0] > 0.3).long()
THREE = X[:, :3].argmax(1)
AMOUNT = X.sum(1) + 5
FLAGS = (X[:, :3] > 0).float()
LENGTHS = torch.randint(1, 9, (ROWS,), generator=DRAWN)
REAL = torch.arange(8) < LENGTHS[:, None]
IDS = torch.randint(1, 12, (ROWS, 8), generator=DRAWN) * REAL
NO_YES, ABC = ("no", "yes"), ("a", "b", "c")
SGD = functools.partial(torch.optim.SGD, lr=1.0)
ONE_STEP = {"optimizer": SGD, "batch_size": ROWS + MICRO - 1, "micro_batch": MICRO, "epochs": 10, "max_steps": 1}


def itself(outputs):
    return outputs


def softmax(outputs):
    return outputs.softmax(1)


def both(second):
    return torch.stack([1 - second.flatten(), second.flatten()], 1)


def both_of_logit(logit):
    return both(logit.sigmoid())


@dataclass
class Case:
    make: Callable
    label: torch.Tensor | None
    plain: Callable  # the whole batch's loss, from the model
    scores: Callable = softmax  # from what the bare model returns, to probabilities or values
    names: tuple = ()  # of the classes, in the order of the outputs
    given: dict = field(default_factory=dict)
    takes_tokens: bool = False
    refusal: str | None = None
    mend: dict = field(default_factory=dict)  # the line that the refusal suggests
    has_metrics: bool = True

    def apply(self, model):
        return model(input_ids=IDS, attention_mask=REAL.long()) if self.takes_tokens else model(X)


def head(width, *last):
    return lambda: nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, width), *last)


def with_loss(make, label, loss, scores=softmax, plain_label=None, **options):
    """The plain loop gives the loss the label in the form that its author had in mind."""
    target = label if plain_label is None else plain_label
    given = {"loss": loss} | options.pop("given", {})
    return Case(make, label, lambda model: loss(model(X), target), scores, given=given, **options)


def with_step(make, label, step, scores=softmax, **options):
    tokens = {"input_ids": IDS, "attention_mask": REAL.long()}
    batch = (tokens if options.get("takes_tokens") else {"input": X}) | {"label": label}

    def plain(model):
        returned = step(model, copy.deepcopy(batch))
        return returned["loss"] if isinstance(returned, dict) else returned

    return Case(make, label, plain, scores, given={"step": step} | options.pop("given", {}), **options)


class Wrapping(nn.Module):
    """`wrap` makes what it returns of its hidden values and its three logits."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 5)
        self.out = nn.Linear(5, 3)

    def forward(self, input):
        hidden = self.hidden(input).tanh()
        return self.wrap(hidden, self.out(hidden))


class InDict(Wrapping):
    def wrap(self, hidden, logits):
        return {"hidden": hidden, "logits": logits}


class InTuple(Wrapping):
    def wrap(self, hidden, logits):
        return logits, hidden


class SoftmaxToServe(Wrapping):
    def wrap(self, hidden, logits):
        return logits if self.training else logits.softmax(1)


class SigmoidByHand(Wrapping):
    def wrap(self, hidden, logits):
        return 1 / (1 + torch.exp(-logits[:, :1]))


class SmallLogit(Wrapping):
    """Every logit starts between 0 and 1."""

    def wrap(self, hidden, logits):
        return 0.5 + logits[:, :1] / 10


class Squeezed(Wrapping):
    def wrap(self, hidden, logits):
        return logits.sum(1, keepdim=True).squeeze()


class Distances(Wrapping):
    def wrap(self, hidden, logits):
        return logits.square()


def focal(logits, labels):
    each = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return ((1 - torch.exp(-each)) ** 2 * each).mean()


def bce_by_hand(p, labels):
    return -(labels * p.clamp(min=1e-7).log() + (1 - labels) * (1 - p).clamp(min=1e-7).log()).mean()


def dice(p, labels):
    return 1 - (2 * (p * labels).sum() + 1) / (p.sum() + labels.sum() + 1)


def masked_mean(outputs, labels):
    known = labels > 5
    return ((outputs - labels).square() * known).sum() / known.sum()


def masked_mean_with_weight(outputs, labels):
    return {"loss": masked_mean(outputs, labels), "weight": (labels > 5).sum()}


def in_checkpoint(model, batch):
    weights = torch.tensor([1.0, 0.0, 7.0])
    return checkpoint(lambda x: F.cross_entropy(model(x), batch["label"], weights), batch["input"], use_reentrant=False)


def tiny(kind, auto_class, **options):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, vocab_size=12, pad_token_id=0, **shape, **still, **options)
    return auto_class.from_config(config)


def classifier(**options):
    return lambda: tiny("bert", transformers.AutoModelForSequenceClassification, **options)


def language_model():
    return tiny("llama", transformers.AutoModelForCausalLM, use_cache=False)


def with_lora():
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"], init_lora_weights=False)
    return peft.get_peft_model(classifier(num_labels=3)(), config)


def logits_loss(loss, label):
    return lambda model: loss(model(input_ids=IDS, attention_mask=REAL.long()).logits, label)


def class_scores(returned):
    return returned.logits.softmax(1)


def its_own_loss(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], labels=batch["label"]).loss


def next_token(model, batch):
    ids, real = batch["input_ids"], batch["attention_mask"]
    return model(ids, real, labels=ids.masked_fill(real == 0, -100)).loss


def next_token_by_hand(model, batch):
    ids, real = batch["input_ids"], batch["attention_mask"]
    each = F.cross_entropy(model(ids, real).logits[:, :-1].transpose(1, 2), ids[:, 1:], reduction="none")
    return (each * real[:, 1:]).sum() / real[:, 1:].sum()


def next_token_with_weight(model, batch):
    return {"loss": next_token_by_hand(model, batch), "weight": batch["attention_mask"][:, 1:].sum()}


def next_token_with_decay(model, batch):
    return next_token(model, batch) + 0.01 * model.lm_head.weight.square().sum()


def next_token_with_row_term(model, batch):
    return next_token(model, batch) + model(batch["input_ids"], batch["attention_mask"]).logits[:, 0].square().mean()


def of_tokens(step, **options):
    return with_step(
        language_model, None, step, lambda out: out.logits, takes_tokens=True, has_metrics=False, **options
    )


class SentenceEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = tiny("bert", transformers.AutoModel)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return F.normalize((tokens * attention_mask[..., None]).sum(1))


def in_batch_negatives(model, batch):
    ids, real = batch["input_ids"], batch["attention_mask"]
    scores = 5 * model(ids, real) @ model(ids[:, :1], real[:, :1]).T
    return F.cross_entropy(scores, torch.arange(len(scores)))


class Lit(lightning.LightningModule):
    """Its forward serves probabilities, and its step takes the logits."""

    def __init__(self):
        super().__init__()
        self.net = head(1)()

    def forward(self, input):
        return self.net(input).sigmoid()

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self.net(batch["input"])[:, 0], batch["label"].float())


COLUMN = TWO[:, None].float()
AMOUNTS = AMOUNT[:, None]
ONE_PASS = {"micro_batch": ONE_STEP["batch_size"]}
TWICE = {"refusal": 'applied twice.*outputs="probabilities"', "mend": {"outputs": "probabilities"}}
NO_WEIGHT = {"refusal": f"no weight makes.*micro_batch={ONE_PASS['micro_batch']}", "mend": ONE_PASS}
CASES = {
    "logits": Case(head(3), THREE, lambda model: F.cross_entropy(model(X), THREE), names=ABC),
    "softmax": Case(head(3, nn.Softmax(1)), THREE, lambda model: F.nll_loss(model(X).log(), THREE), itself),
    "log-softmax": with_loss(head(3, nn.LogSoftmax(1)), THREE, nn.NLLLoss(), torch.exp, names=ABC),
    "softmax twice": with_loss(head(3, nn.Softmax(1)), THREE, nn.CrossEntropyLoss(), itself, **TWICE),
    "softmax to serve": with_loss(SoftmaxToServe, THREE, F.cross_entropy, itself),
    "sigmoid": Case(head(1, nn.Sigmoid()), TWO, lambda model: F.binary_cross_entropy(model(X), COLUMN), both, NO_YES),
    "sigmoid, wrapped": with_loss(
        head(1, nn.Sigmoid()), TWO, lambda p, y: F.binary_cross_entropy(p, y, 1 + y), both, COLUMN
    ),
    "sigmoid by hand": with_loss(SigmoidByHand, TWO, bce_by_hand, both, COLUMN, names=NO_YES),
    "sigmoid twice": with_loss(head(1, nn.Sigmoid()), TWO, focal, both, COLUMN, **TWICE),
    "log-sigmoid": with_loss(
        head(1, nn.LogSigmoid()), TWO, lambda o, y: bce_by_hand(o.exp(), y), lambda o: both(o.exp()), COLUMN
    ),
    "small logit, focal": with_loss(SmallLogit, TWO, focal, both_of_logit, COLUMN),
    "class weights": with_loss(head(3), THREE, lambda o, y: 2 * F.cross_entropy(o, y, torch.tensor([1.0, 9, 3]))),
    "several labels": with_loss(head(3), FLAGS, focal, torch.sigmoid),
    "soft labels": with_loss(
        head(3), X[:, :3].softmax(1), lambda o, y: F.kl_div(o.log_softmax(1), y, reduction="batchmean")
    ),
    "rates": with_loss(head(1), X[:, 0].sigmoid(), nn.BCEWithLogitsLoss(), torch.sigmoid, X[:, :1].sigmoid()),
    "dice": with_loss(head(3, nn.Sigmoid()), FLAGS, dice, itself, **NO_WEIGHT),
    "squeezed model": Case(Squeezed, AMOUNT, lambda model: F.mse_loss(model(X), AMOUNT), itself),
    "squeezing loss": with_loss(head(1), AMOUNT, lambda o, y: (o.squeeze() - y).square().mean(), itself),
    "sum": with_loss(head(1), AMOUNT, lambda o, y: (o - y).square().sum() / 100, itself, AMOUNTS),
    "rmse": with_loss(head(1), AMOUNT, lambda o, y: F.mse_loss(o, y).sqrt(), itself, AMOUNTS, **NO_WEIGHT),
    "log of the label": with_loss(
        head(1), AMOUNT.exp(), lambda o, y: F.l1_loss(o, y.log()), itself, AMOUNTS.exp(), has_metrics=False
    ),
    "masked mean": with_loss(
        head(1), AMOUNT, masked_mean, itself, AMOUNTS, refusal='"weight": count', mend={"loss": masked_mean_with_weight}
    ),
    "dict": with_loss(InDict, THREE, lambda o, y: F.cross_entropy(o["logits"], y), lambda o: softmax(o["logits"])),
    "tuple, auxiliary term": with_loss(
        InTuple, THREE, lambda o, y: F.cross_entropy(o[0], y) + o[1].abs().mean(), lambda o: softmax(o[0]), names=ABC
    ),
    "checkpointed loss": with_step(head(3), THREE, in_checkpoint),
    "classifier's own order": Case(
        classifier(id2label={0: "c", 1: "A", 2: "b"}),
        THREE,
        logits_loss(F.cross_entropy, THREE),
        class_scores,
        ("c", "a", "b"),
        takes_tokens=True,
    ),
    "classifier's own loss": with_step(classifier(num_labels=3), THREE, its_own_loss, class_scores, takes_tokens=True),
    "regressor": Case(
        classifier(num_labels=1), AMOUNT, logits_loss(F.mse_loss, AMOUNTS), lambda out: out.logits, takes_tokens=True
    ),
    "LoRA": Case(with_lora, THREE, logits_loss(F.cross_entropy, THREE), class_scores, ABC, takes_tokens=True),
    "tokens": of_tokens(next_token),
    "tokens by hand": of_tokens(next_token_by_hand, refusal='"weight": count', mend={"step": next_token_with_weight}),
    "tokens and decay": of_tokens(next_token_with_decay),
    "tokens and rows": of_tokens(next_token_with_row_term, **NO_WEIGHT),
    "sentence encoder": with_step(
        SentenceEncoder,
        None,
        in_batch_negatives,
        itself,
        takes_tokens=True,
        has_metrics=False,
        given={"micro_batch": None},
    ),
    "Lightning": Case(Lit, TWO, lambda model: model.training_step({"input": X, "label": TWO}, 0), both),
}


def table_for(case):
    columns = {"input_ids": IDS, "attention_mask": REAL.long()} if case.takes_tokens else {"input": X}
    frame = pd.DataFrame({name: values.tolist() for name, values in columns.items()})
    if case.label is not None:
        frame["y"] = [case.names[index] for index in case.label] if case.names else case.label.tolist()
    return frame, {"features": {name: name for name in columns}, "label": None if case.label is None else "y"}


def values_in(scored):
    assert scored.error.isna().all()
    column = scored["probability" if "probability" in scored else "prediction"]
    return np.stack([np.ravel(list(row) if np.iterable(row) else row) for row in column])


def by_onnx(run, frame, path):
    session = onnxruntime.InferenceSession(run.export(path))
    types = {"tensor(float)": np.float32, "tensor(double)": float, "tensor(int64)": np.int64}
    fed = {each.name: np.array(frame[each.name].tolist(), types[each.type]) for each in session.get_inputs()}
    return session.run(None, fed)[0].reshape(len(frame), -1)


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_a_plain_loops_and_every_route_gives_the_bare_models_scores(name, tmp_path):
    case = CASES[name]
    frame, columns = table_for(case)
    model = case.make()

    def fit(**more):
        options = {key: value for key, value in (ONE_STEP | columns | case.given | more).items() if value is not None}
        return sds.fit(model, data=frame, val_data=frame, run=tmp_path / "run", **options)

    if case.refusal:
        with pytest.raises(sds.UsageError, match=case.refusal):
            fit()
    run = fit(**case.mend)

    plain = copy.deepcopy(model).train()
    # A step with fewer rows than batch_size weighs less, unless its loss is a sum.
    share = 1 if name == "sum" else ROWS / ONE_STEP["batch_size"]
    (share * case.plain(plain)).backward()
    SGD(plain.parameters()).step()
    torch.testing.assert_close(run.model.state_dict(), plain.state_dict(), atol=2e-5, rtol=1e-4)

    with torch.no_grad():
        expected = case.scores(case.apply(plain.eval())).reshape(ROWS, -1).numpy()
    agrees = functools.partial(np.testing.assert_allclose, atol=1e-4, rtol=1e-3)
    loaded = sds.load(run.path)
    agrees(values_in(run.transform(frame)), expected)
    agrees(values_in(loaded.transform(frame[:1])), expected[:1])
    assert not case.names or run.classes == list(case.names)

    measured = run.evaluate(frame)
    assert measured == pytest.approx({key: run.metrics[key] for key in measured}, rel=1e-4)
    if not case.has_metrics:
        assert set(measured) == {"val_loss", "val_count"}
    elif not run.classes:
        assert measured["val_mae"] == pytest.approx(np.abs(expected[:, 0] - case.label.numpy()).mean(), rel=1e-3)
    elif name in ("several labels", "dice"):
        assert measured["val_top1"] == pytest.approx(((expected > 0.5) == FLAGS.numpy()).mean())
    else:
        truth = case.label if case.label.ndim == 1 else case.label.argmax(1)
        assert measured["val_top1"] == pytest.approx((expected.argmax(1) == truth.numpy()).mean())

    agrees(by_onnx(loaded, frame, tmp_path / "model.onnx"), expected)
    agrees(values_in(mlflow.pyfunc.load_model(run.export(tmp_path / "mlflow", "mlflow")).predict(frame)), expected)
    if isinstance(model, (transformers.PreTrainedModel, peft.PeftModel)):
        auto_class = getattr(
            transformers, f"AutoModelFor{'CausalLM' if case.label is None else 'SequenceClassification'}"
        )
        with torch.no_grad():
            returned = case.apply(auto_class.from_pretrained(loaded.export(tmp_path / "folder", "transformers")))
        agrees(case.scores(returned).reshape(ROWS, -1), expected)


def test_scores_that_the_loss_lowers_for_the_right_class_are_refused(tmp_path):
    frame, columns = table_for(CASES["logits"])
    with pytest.raises(sds.UsageError, match="does not raise the output of a row's own class"):
        sds.fit(Distances, data=frame, run=tmp_path, loss=lambda o, y: F.cross_entropy(-o, y), **columns)


def test_a_classifier_whose_classes_have_other_names_is_refused_until_it_is_told(tmp_path):
    frame, columns = table_for(CASES["LoRA"])
    model = classifier(id2label=dict(enumerate(["bad", "fair", "good"])))()
    with pytest.raises(sds.UsageError, match=r"model\.config\.id2label = \{0: 'a', 1: 'b', 2: 'c'\}"):
        sds.fit(model, data=frame, run=tmp_path, **columns)
    model.config.id2label = {0: "b", 1: "a", 2: "c"}
    assert sds.fit(model, data=frame, val_data=frame, run=tmp_path, epochs=1, **columns).classes == ["b", "a", "c"]
