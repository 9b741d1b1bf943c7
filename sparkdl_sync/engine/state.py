"""All that a checkpoint holds, and its form as tensors and JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.compiling import compile_by_block
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.irregular_buffers import Unbounded, find_unbounded
from sparkdl_sync.engine.nests import snapshot
from sparkdl_sync.engine.optim import optimizer_state
from sparkdl_sync.engine.task import Task
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.noise import NoiseScale

_PLAIN = ("step", "samples_seen", "epoch_loss", "metrics", "validated_step")


class Saved(NamedTuple):
    tensors: dict[str, Tensor]  # copies on the CPU, which later steps do not touch
    values: dict[str, Any]  # in JSON's types


@dataclass
class TrainState:
    model: nn.Module
    optimizer: Any
    scaler: torch.amp.GradScaler
    # Found in the new model, because a buffer that starts at infinity may be finite in a checkpoint.
    unbounded: Unbounded
    step: int = 0
    samples_seen: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's samples so far
    metrics: dict[str, float] = field(default_factory=dict)
    validated_step: int = -1
    compression: dict[str, Tensor] = field(default_factory=dict)
    noise: NoiseScale = field(default_factory=NoiseScale)
    growth: list[tuple[int, int]] = field(default_factory=list)  # as in Geometry

    def weights(self) -> dict[str, Tensor]:
        return {name: snapshot(tensor) for name, tensor in self.model.state_dict().items()}

    def model_tensors(self) -> dict[str, Tensor]:
        """Copy the state dict, and the buffers that `persistent=False` keeps out of it."""
        weights = self.weights()
        tensors = {f"model/{name}": tensor for name, tensor in weights.items()}
        for name, buffer in self.model.named_buffers():
            if name not in weights:
                tensors[f"buffers/{name}"] = snapshot(buffer)
        return tensors

    def load_model(self, tensors: dict[str, Tensor]) -> None:
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        for name, buffer in self.model.named_buffers():
            if (saved := tensors.get(f"buffers/{name}")) is not None:
                # A cache may have grown, and an expanded tensor cannot be copied into.
                buffer.data = saved.to(buffer.device, copy=True)

    def save(self) -> Saved:
        tensors, optimizer = optimizer_state.save(self.optimizer, self.model.named_parameters())
        tensors |= self.model_tensors()
        tensors |= {f"compression/{name}": snapshot(tensor) for name, tensor in self.compression.items()}
        values = {name: getattr(self, name) for name in _PLAIN} | {
            "noise": asdict(self.noise),
            "growth": list(self.growth),
            "scaler": self.scaler.state_dict(),
            "optimizer_state": optimizer,
        }
        return Saved(tensors, values)

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.load_model(tensors)
        parameters = self.model.named_parameters()
        if "optimizer_state" in values:
            optimizer_state.restore(self.optimizer, parameters, tensors, values["optimizer_state"])
        else:
            optimizer_state.restore_version_1(self.optimizer, parameters, tensors, values["optimizer"])
        device = next(self.model.parameters()).device
        for path, tensor in tensors.items():
            if path.startswith("compression/"):
                self.compression[path.removeprefix("compression/")] = tensor.to(device, copy=True)
        for name in _PLAIN:
            setattr(self, name, values[name])
        self.noise = NoiseScale(**values.get("noise", {}))
        self.growth = list(values.get("growth", ()))
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])


def new_state(config: RunConfig, task: Task, processor: Processor) -> TrainState:
    processor.seed(draws.stream_seed(config.seed, "weights"))
    model = task.build_model().to(processor.device)
    if config.compile:
        compile_by_block(model, config.micro_batch)
    scaler = torch.amp.GradScaler(processor.device.type, enabled=processor.precision == torch.float16)
    return TrainState(model, task.build_optimizer(model), scaler, find_unbounded(model))
