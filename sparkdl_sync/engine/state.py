"""All that a checkpoint holds, and how every worker comes to start from the same state."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, Protocol

import safetensors.torch
import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine import nests
from sparkdl_sync.engine.averaging import Averaged
from sparkdl_sync.engine.buffers import find_unbounded
from sparkdl_sync.engine.compiling import compile_by_block
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.frozen import ChangingWeights
from sparkdl_sync.engine.optim.optimizer_state import OptimizerState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.checkpoints import Checkpoint
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.noise import NoiseScale


class Stateful(Protocol):
    """A part of training that changes from step to step. Its state is a nest of tensors and plain values."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Saved(NamedTuple):
    tensors: dict[str, Tensor]  # copies on the CPU, which later steps do not touch
    values: dict[str, Any]  # in JSON's types


@dataclass
class RunProgress:
    """How far a run has come. The driver reads these fields from a checkpoint, so they are a stored format."""

    step: int = 0
    samples_seen: int = 0
    epoch_loss: float = 0.0  # summed over the epoch's samples so far
    epoch_logged: dict[str, tuple[float, int]] = field(default_factory=dict)  # likewise, with the samples counted
    validated_step: int = -1
    metrics: dict[str, float] = field(default_factory=dict)  # of that step
    score: list[float] = field(default_factory=list)  # Of two validations, the one with the greater list is better.
    has_learned: bool = False  # whether some epoch has validated well above chance
    noise: NoiseScale = field(default_factory=NoiseScale)
    growth: list[tuple[int, int]] = field(default_factory=list)  # as in Geometry


class TrainState:
    """A new model and what trains it, on a worker's device."""

    def __init__(self, config: RunConfig, task: Task, processor: Processor) -> None:
        processor.seed(draws.stream_seed(config.seed, "weights"))
        self._task = task
        self._device = processor.device
        self.model = task.make_model().to(processor.device)
        # These are found in the new model, because a buffer that starts at infinity may be finite in a checkpoint.
        self.unbounded = find_unbounded(self.model)
        self.averaged = Averaged(self.model, self.unbounded, may_set_apart=not task.is_static) if config.ema else None
        if config.compile:
            compile_by_block(self.model, config.micro_batch)
        self.changing = ChangingWeights(self.model, may_set_apart=not task.is_static)
        self.optimizer = self._new_optimizer()
        self.scaler = torch.amp.GradScaler(processor.device.type, enabled=processor.precision == torch.float16)
        self.compression = _Tensors(processor.device)
        self.frozen_digest: str | None = None  # of the file that has the other weights, once there is one
        self.progress = RunProgress()
        self.best = Best() if config.keeps_best else None

    @property
    def result(self) -> Averaged | TrainState:
        """What holds the `model` that is validated and exported, and its `changing` weights."""
        return self.averaged or self

    def weights(self) -> dict[str, Tensor]:
        """Copy the state dict of the model to export to the CPU."""
        return {name: nests.snapshot(tensor) for name, tensor in self.result.model.state_dict().items()}

    def save(self) -> Saved:
        """Copy all the state that changes. A part's tensors have names that start with the part's."""
        tensors: dict[str, Tensor] = {}
        described = {name: nests.pack(part.state_dict(), name, tensors) for name, part in self._parts().items()}
        return Saved(tensors, asdict(self.progress) | {"parts": described})

    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        """Load what `save` gave."""
        parts = self._parts()
        for name, described in values["parts"].items():
            state = nests.unpack(described, tensors, self._device)
            if state:  # A scaler that was off has no state.
                parts[name].load_state_dict(state)
        known = {each.name: values[each.name] for each in fields(RunProgress) if each.name in values}
        known["noise"] = NoiseScale(**values["noise"])
        self.progress = RunProgress(**known)

    def model_tensors(self) -> dict[str, Tensor]:
        """Copy the model's parameters and all of its buffers."""
        tensors: dict[str, Tensor] = {}
        nests.pack(self.model.state_dict(), "model", tensors)
        nests.pack(_UnsavedBuffers(self.model).state_dict(), "buffers", tensors)
        return tensors

    def start_from(self, model_tensors: dict[str, Tensor]) -> None:
        """Take another worker's new model."""
        for name in ("model", "buffers"):
            self._parts()[name].load_state_dict(_under(name, model_tensors))
        for weights in {self.changing, self.result.changing}:
            weights.set_frozen_apart()
        self.optimizer = self._new_optimizer()  # An optimizer may copy the weights when it is made.

    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {
            "model": self.changing,
            "buffers": _UnsavedBuffers(self.model),
            "optimizer": OptimizerState(self.optimizer, self.model.named_parameters()),
            "scaler": self.scaler,
            "compression": self.compression,
        }
        parts |= {"averaged": self.averaged} if self.averaged else {}
        return parts | ({"best": self.best} if self.best else {})

    def _new_optimizer(self) -> Any:
        optimizer = self._task.make_optimizer(self.model)
        for group in optimizer.param_groups:
            group["initial_lr"] = float(group["lr"])
        return optimizer


class _UnsavedBuffers:
    """The buffers that `persistent=False` keeps out of a model's state dict."""

    def __init__(self, model: nn.Module) -> None:
        saved = model.state_dict(keep_vars=True)
        self._buffers = {name: buffer for name, buffer in model.named_buffers() if name not in saved}

    def state_dict(self) -> dict[str, Tensor]:
        return self._buffers

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name in state.keys() & self._buffers.keys():
            # A cache may have grown, and an expanded tensor cannot be copied into.
            self._buffers[name].data = state[name].to(self._buffers[name].device, copy=True)


class _Tensors(dict[str, Tensor]):
    """Tensors on a device, which their user adds as it needs them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def state_dict(self) -> dict[str, Tensor]:
        return self

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.update({name: tensor.to(self._device, copy=True) for name, tensor in state.items()})


def _under(part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


@dataclass
class Best:
    """The weights that have validated best, and the number of validations since.

    It is part of every checkpoint, so the result does not depend on which older ones still exist.
    """

    step: int = 0
    score: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    validations_since: int = 0

    def is_beaten_by(self, score: list[float]) -> bool:
        """Tell whether a score is a gain. One that is not a number never is."""
        return not math.isnan(score[0]) and score > self.score

    def offer(self, step: int, score: list[float], metrics: dict[str, float], model: ChangingWeights) -> None:
        """Take note of a validation, and copy the weights if it is the best so far."""
        if not self.is_beaten_by(score):
            self.validations_since += 1
            return
        self.step = step
        self.score = score
        self.metrics = metrics
        self.weights = {name: nests.snapshot(tensor) for name, tensor in model.state_dict().items()}
        self.validations_since = 0

    def state_dict(self) -> dict[str, Any]:
        """Give all the fields."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the fields that `state_dict` gave."""
        vars(self).update(state)


def start_alike(state: TrainState, checkpoint: Checkpoint | None, worker: Worker) -> None:
    """Restore the checkpoint on every worker, or else give them rank 0's model. Only rank 0 reads storage."""
    worker.heartbeat.reach_exchange()
    if checkpoint:
        if checkpoint.frozen:
            frozen = _broadcast(checkpoint.frozen.read() if worker.is_first else b"", worker)
            state.model.load_state_dict(frozen, strict=False)
            state.frozen_digest = checkpoint.frozen.sha256
        state.restore(_broadcast(checkpoint.tensors.read() if worker.is_first else b"", worker), checkpoint.values)
    else:
        state.start_from(_broadcast(safetensors.torch.save(state.model_tensors()) if worker.is_first else b"", worker))


def _broadcast(data: bytes, worker: Worker) -> dict[str, Tensor]:
    """Give every worker the tensors that rank 0 has serialised."""
    device = worker.processor.device
    size = torch.tensor([len(data)], device=device)
    worker.collective.broadcast(size, "state size")
    buffer = torch.frombuffer(bytearray(data or int(size)), dtype=torch.uint8).to(device)
    worker.collective.broadcast(buffer, "state")
    return safetensors.torch.load(buffer.cpu().numpy().tobytes())
