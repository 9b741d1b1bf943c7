"""Parts that are given in eval() stay so, and a change of mode is no more than that."""

import lightning
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import sparkdl_sync as sds
from sparkdl_sync.api import own_model
from sparkdl_sync.cluster.launch.channel import pack, unpack
from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.recipes.custom import modes
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.tasks.spec import TaskSpec
from tests.recipes.tasks import build_task
from tests.release.releases import forget
from tests.support import weights_of


class FrozenBody(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)).requires_grad_(False).eval()
        self.body.append(nn.BatchNorm1d(4))  # This one trains, though its parent does not.
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        assert not self.body[2].training
        return self.head(self.body(x))

    def training_step(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1].flatten().long())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


WHOLE_BATCHES = {"batch_size": 48, "micro_batch": 48, "epochs": 3}


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()], ids=["its step", "a loss"])
def test_a_part_in_eval_stays_so_as_under_a_trainer_across_validations_and_a_resume(fit, rows, loss, capsys):
    model = FrozenBody()
    as_any_model = {"loss": loss, "optimizer": lambda p: torch.optim.SGD(p, lr=0.1), "lr.decay_fractions": ()}
    options = WHOLE_BATCHES | (as_any_model if loss else {})
    fit(model, max_steps=1, **options)
    run = fit(model, **options)
    assert "Kept in evaluation mode, as given: body." in capsys.readouterr().err

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), batch_size=48)
    lightning.Trainer(accelerator="cpu", max_epochs=3, **quiet).fit(model, loader)
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())
    assert run.model.body[1].running_mean.tolist() == [0] * 4
    assert run.model.body[3].num_batches_tracked == 3


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 2))


def test_a_model_that_is_in_eval_as_a_whole_trains_as_a_whole(fit):
    model = with_norm()
    assert weights_of(fit(model.eval(), "loaded")) == weights_of(fit(model.train(), "new"))


def test_other_modes_are_another_run(fit):
    model = with_norm()
    fit(model, max_steps=1)
    with pytest.raises(sds.UsageError, match="the parts in evaluation mode"):
        fit(model.train())


def test_a_run_from_before_modes_were_kept_goes_on_as_it_began(fit, tmp_path):
    model = with_norm().train()
    whole = fit(model, "whole")
    fit(model, max_steps=2)
    forget(tmp_path / "run", "the parts in evaluation mode")
    model[0].eval()
    fit(model, max_steps=4)
    assert weights_of(fit(model)) == weights_of(whole)


@pytest.fixture
def loaded(tmp_path):
    config = transformers.BertConfig(
        vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    return lambda: transformers.AutoModel.from_pretrained(tmp_path / "bert")


def test_the_mode_that_from_pretrained_leaves_counts_only_if_frozen_or_under_lightning(loaded):
    lora = peft.get_peft_model(loaded(), peft.LoraConfig())
    model = nn.ModuleDict({"tuned": loaded(), "lora": lora, "teacher": loaded().requires_grad_(False)})
    assert modes.outermost(modes.given_in_eval(model, is_lightning=False)) == ["teacher"]
    assert "tuned" in modes.given_in_eval(model, is_lightning=True)


def test_a_loaded_model_does_not_call_the_hub_when_a_gpu_worker_changes_its_mode(loaded, tmp_path, monkeypatch):
    given = peft.get_peft_model(loaded(), peft.LoraConfig())
    _, parts = own_model.configured(given, {}, {}, RunFolder(locate(tmp_path / "run")))
    of_worker = build_task(
        resolve("custom", {}), TaskSpec.for_images("ab", own=unpack(pack(parts))), torch.device("cpu")
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(transformers.PreTrainedModel, "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    assert of_worker.in_mode(of_worker.make_model(), training=True).base_model.model.training
    assert given.base_model.model.use_kernels  # The user's own copy is as it was.
