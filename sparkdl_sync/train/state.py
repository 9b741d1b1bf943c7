"""All that a checkpoint holds, and its form as tensors and JSON."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.plan import draws
from sparkdl_sync.plan.noise import NoiseScale
from sparkdl_sync.tasks.task import Task
from sparkdl_sync.train.compiling import compile_by_block
from sparkdl_sync.train.device import Processor

_PLAIN = ("step", "samples_seen", "epoch_loss", "metrics", "validated_step")


@dataclass
class TrainState:
    model: nn.Module
    optimizer: Any
    scaler: torch.amp.GradScaler
    step: int = 0
    samples_seen: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's samples so far
    metrics: dict[str, float] = field(default_factory=dict)
    validated_step: int = -1
    compression: dict[str, Tensor] = field(default_factory=dict)
    noise: NoiseScale = field(default_factory=NoiseScale)
    growth: list[tuple[int, int]] = field(default_factory=list)  # as in Geometry

    def weights(self) -> dict[str, Tensor]:
        return {name: _snapshot(tensor) for name, tensor in self.model.state_dict().items()}

    def tensors(self) -> dict[str, Tensor]:
        """Copies on the CPU, which later steps do not touch."""
        tensors = {f"model/{name}": tensor for name, tensor in self.weights().items()}
        for name, parameter in self.model.named_parameters():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    tensors[f"optimizer/{name}/{key}"] = _snapshot(value)
        return tensors | {f"compression/{name}": _snapshot(tensor) for name, tensor in self.compression.items()}

    def values(self) -> dict[str, Any]:
        numbers = {
            f"{name}/{key}": value
            for name, parameter in self.model.named_parameters()
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if isinstance(value, (int, float))
        }
        return {name: getattr(self, name) for name in _PLAIN} | {
            "noise": asdict(self.noise),
            "growth": list(self.growth),
            "scaler": self.scaler.state_dict(),
            "optimizer": numbers,
        }

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.model.load_state_dict({name: tensors[f"model/{name}"] for name in self.model.state_dict()})
        parameters = dict(self.model.named_parameters())
        device = next(iter(parameters.values())).device
        groups = {parameter: group for group in self.optimizer.param_groups for parameter in group["params"]}
        for path, tensor in tensors.items():
            if path.startswith("compression/"):
                self.compression[path.removeprefix("compression/")] = tensor.to(device, copy=True)
            elif path.startswith("optimizer/"):
                name, _, key = path.removeprefix("optimizer/").rpartition("/")
                parameter = parameters[name]
                self.optimizer.state[parameter][key] = _placed(tensor, key, parameter, groups[parameter])
        for path, number in values["optimizer"].items():
            name, _, key = path.rpartition("/")
            self.optimizer.state[parameters[name]][key] = number
        for name in _PLAIN:
            setattr(self, name, values[name])
        self.noise, self.growth = NoiseScale(**values.get("noise", {})), list(values.get("growth", ()))
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])


def new_state(config: RunConfig, task: Task, processor: Processor) -> TrainState:
    processor.seed(draws.stream_seed(config.seed, "weights"))
    model = task.build_model().to(processor.device)
    if config.compile:
        compile_by_block(model, config.micro_batch)
    scaler = torch.amp.GradScaler(processor.device.type, enabled=processor.precision == torch.float16)
    return TrainState(model, task.build_optimizer(model), scaler)


def _placed(state: Tensor, key: str, parameter: Tensor, group: dict[str, Any]) -> Tensor:
    """Put an optimizer's tensor where torch keeps it: with its parameter, apart from a step that the host counts."""
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return state
    if state.shape == parameter.shape:
        # Another memory layout would run other kernels, which can round differently.
        return torch.empty_like(parameter, dtype=state.dtype).copy_(state)
    return state.to(parameter.device)


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
