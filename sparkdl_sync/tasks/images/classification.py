"""Image classification with a built-in or a pretrained model."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.data.dataset.reader import Rows
from sparkdl_sync.data.loading.processes.messages import Decoding
from sparkdl_sync.engine.optim import built_in
from sparkdl_sync.engine.task import Batch, Collate, Loss, Measurement
from sparkdl_sync.runs.model_card import WEIGHTS
from sparkdl_sync.schedule.order import MicroBatch
from sparkdl_sync.tasks.images import models, small_resnet
from sparkdl_sync.tasks.inputs import Inputs, class_weights
from sparkdl_sync.tasks.subject import Subject


class ImageClassification:
    """`label_map` turns a dataset's labels into indices of the subject's classes, where the two differ."""

    may_skip_parameters = False
    is_static = True
    weighs_rows = False

    def __init__(
        self, config: RunConfig, subject: Subject, device: torch.device, label_map: Sequence[int] = ()
    ) -> None:
        self.config = config
        self.subject = subject
        self.inputs = Inputs(config, subject, device)
        self._label_map = label_map or range(len(subject.classes))
        self._weights = class_weights(subject.class_rows, device) if config.balance and subject.class_rows else None
        self.columns = [self.inputs.column, "label"]
        self.metrics = ["loss", "top1", "top5"]
        self.whole_metrics: Mapping[str, Callable[..., Any]] = {}
        self.sample_bytes = self.inputs.sample_bytes + 8
        self.head = "fc"

    def build_model(self) -> nn.Module:
        config = self.config
        model = models.build(
            config.model, models.library_of(config), len(self.subject.classes), config.image.size or 224
        )
        if config.is_pretrained:
            self.head = models.head_of(model)
        return models.channels_last(model)

    def build_optimizer(self, model: nn.Module) -> Any:
        return built_in.build(model, self.config, self.head if self.config.finetune.mode == "full" else "")

    def collate(self, samples: int, *, training: bool) -> Collate:
        load = self.inputs.loader(samples, training=training)
        return lambda batch, rows: self.assemble(batch, load(batch, rows[self.inputs.column]), rows)

    def decoding(self, *, training: bool) -> Decoding | None:
        return self.inputs.decoding(training=training)

    def assemble(self, batch: MicroBatch, inputs: Any, rows: Rows) -> Batch:
        return inputs, self.labels(rows["label"]), self.inputs.seed_of(batch)

    def stage(self, batch: Batch) -> Batch:
        """With mixup, the batch gains the share of each blend that is the sample's own."""
        staged = (self.inputs.cut(batch[0]), *batch[1:])
        if not self.config.mixup:
            return staged
        own = np.random.RandomState(batch[2]).beta(self.config.mixup, self.config.mixup)
        return (*staged, torch.full((), own, device=batch[1].device))

    def labels(self, stored: list[Any]) -> Tensor:
        return torch.tensor([self._label_map[label] for label in stored])

    def model_inputs(self, batch: Batch, *, training: bool) -> Tensor:
        return self.inputs.finish(batch[0], batch[2], training=training)

    def forward(self, model: nn.Module, inputs: Tensor) -> Any:
        """Apply the model, and give what the loss takes."""
        return model(inputs).float()

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs: Tensor = self.forward(model, self.model_inputs(batch, training=model.training))
        return outputs

    def probabilities(self, outputs: Tensor) -> Tensor | None:
        return outputs.softmax(1)

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        inputs = self.model_inputs(batch, training=True)
        labels = batch[1]
        if not self.config.mixup:
            return self._training_loss(self.forward(model, inputs), labels)
        # Mixup (Zhang et al., arXiv 1710.09412). A micro-batch is in random order, so neighbours are random pairs.
        own: Tensor = batch[3]
        outputs = self.forward(model, inputs.lerp(inputs.roll(1, 0), 1 - own))
        first = self._training_loss(outputs, labels)
        second = self._training_loss(outputs, labels.roll(1, 0))
        return Loss(own * first.total + (1 - own) * second.total, first.weight)

    def _training_loss(self, returned: Any, labels: Tensor) -> Loss:
        smoothing = self.config.label_smoothing
        total = functional.cross_entropy(returned, labels, self._weights, reduction="sum", label_smoothing=smoothing)
        return Loss(total)

    def measure(self, model: nn.Module, batch: Batch) -> Measurement:
        logits = self.outputs(model, batch)
        labels = batch[1]
        top1 = logits.argmax(1) == labels
        top5 = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]
        loss = functional.cross_entropy(logits, labels, reduction="sum")
        sums = torch.stack([total.double() for total in (loss, top1.sum(), top5.sum())])
        counts = torch.full_like(sums, len(labels))
        return Measurement(sums, counts, labels, self.probabilities(logits), logits, labels)

    def describe(self) -> dict[str, Any]:
        subject = self.subject
        return {
            "architecture": self.config.model,
            "library": models.library_of(self.config),
            "outputs": subject.parts.kind if subject.parts else "classes",
            "classes": list(subject.classes),
            "class_names": list(subject.class_names or subject.classes),
            "named_labels": subject.named_labels,
            "preprocessing": self.inputs.describe(),
        }

    def export_files(self, weights: dict[str, Tensor]) -> dict[str, bytes]:
        own = self.config.model == "small-resnet"
        source = {"small_resnet.py": inspect.getsource(small_resnet).encode()} if own else {}
        return {WEIGHTS: safetensors.torch.save(weights)} | source
