"""All that a checkpoint holds, and how every worker comes to start from the same state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine import nests, tensor_files
from sparkdl_sync.engine.averaging import Averaged
from sparkdl_sync.engine.buffers import find_unbounded
from sparkdl_sync.engine.compiling import compile_by_block
from sparkdl_sync.engine.deferred import in_memory_order
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.frozen import ChangingWeights
from sparkdl_sync.engine.optim.optimizer_state import OptimizerState
from sparkdl_sync.engine.sharding.shards import Shards
from sparkdl_sync.engine.task import Task
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.checkpoints import Checkpoint, Tensors
from sparkdl_sync.schedule import draws
from sparkdl_sync.schedule.noise import NoiseScale

_SENT_ALONE_BYTES = 2**20


class Stateful(Protocol):
    """A part of training that changes from step to step. Its state is a nest of tensors and plain values."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class Saved(NamedTuple):
    tensors: dict[str, Tensor]  # those that this worker keeps, which the next step changes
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
    """A new model and what trains it, on a worker's device. `shards_for` chooses how to shard the model."""

    def __init__(
        self,
        config: RunConfig,
        task: Task,
        processor: Processor,
        shards_for: Callable[[nn.Module], Shards] | None = None,
    ) -> None:
        processor.seed(draws.stream_seed(config.seed, "weights"))
        self._task = task
        self._device = processor.device
        model = task.make_model()
        self.shards = shards_for(model) if shards_for else Shards(Worker(processor))
        self.model = model = self.shards.placed(model)
        # These are found in the new model, because a buffer that starts at infinity may be finite in a checkpoint.
        self.unbounded = find_unbounded(self.model)
        self.averaged = None
        if config.ema:
            self.averaged = Averaged(model, self.shards.twin(model), self.unbounded, may_set_apart=not task.is_static)
        if config.compile:
            compile_by_block(self.model, config.micro_batch)
        self.changing = ChangingWeights(self.model, may_set_apart=not task.is_static)
        self.optimizer = self._new_optimizer()
        self.scaler = torch.amp.GradScaler(processor.device.type, enabled=processor.precision == torch.float16)
        self.compression = _Tensors(processor.device)
        self.frozen_digests: list[str] | None = None  # of any files that have the other weights, once that is known
        self.progress = RunProgress()
        self.best = Best() if config.keeps_best else None

    @property
    def result(self) -> Averaged | TrainState:
        """What holds the `model` that is validated and exported, and its `changing` weights."""
        return self.averaged or self

    def weights(self) -> dict[str, Tensor]:
        """Give the state dict of the model to export. Other workers' tensors can be read while they are lending."""
        return dict(self.result.model.state_dict())

    def save(self) -> Saved:
        """Give all the state that changes. A part's tensors have names that start with the part's."""
        tensors: dict[str, Tensor] = {}
        described = {name: nests.pack(part.state_dict(), name, tensors) for name, part in self._parts().items()}
        return Saved(tensors, asdict(self.progress) | {"parts": described})

    def restore(self, tensors: Mapping[str, Tensor], values: dict[str, Any]) -> None:
        """Load what `save` gave."""
        parts = self._parts()
        for name, described in values["parts"].items():
            state = nests.unpack(described, tensors, self._device)
            if state:  # A scaler that was off has no state.
                parts[name].load_state_dict(state)
        if self.best:
            self.best.keep(self.best.weights, self.result.changing)
        known = {each.name: values[each.name] for each in fields(RunProgress) if each.name in values}
        known["noise"] = NoiseScale(**values["noise"])
        self.progress = RunProgress(**known)

    def take_first_workers(self, worker: Worker) -> None:
        """Overwrite the new model with rank 0's, but for the weights that have owners."""
        parameters = [each for each in self.model.parameters() if each not in self.shards.lent]
        large = [each for each in parameters if each.nbytes > _SENT_ALONE_BYTES and each.is_contiguous()]
        for number, parameter in enumerate(large):
            worker.collective.broadcast(in_memory_order(parameter).view(torch.uint8), f"first weight {number}")
        apart = {*large, *self.shards.lent}
        named = self.model.state_dict(keep_vars=True)
        buffers = _UnsavedBuffers(self.model)
        small = {name: each for name, each in named.items() if each not in apart} | buffers.state_dict()
        small = tensor_files.parsed(_broadcast(lambda: b"".join(tensor_files.pieces(small)), worker))
        self.changing.load_state_dict({name: small[name] for name in named if name in small})
        buffers.load_state_dict(small)
        for weights in {self.changing, self.result.changing}:
            weights.set_frozen_apart()
        self.optimizer = self._new_optimizer()  # An optimizer may copy the weights when it is made.

    def _parts(self) -> dict[str, Stateful]:
        parts: dict[str, Stateful] = {
            "model": self.changing,
            "buffers": _UnsavedBuffers(self.model),
            "optimizer": OptimizerState(self.optimizer, self.shards.masters(self.model).items(), self.shards.updates),
            "scaler": self.scaler,
            "compression": self.compression,
        }
        parts |= {"averaged": self.averaged} if self.averaged else {}
        return parts | ({"best": self.best} if self.best else {})

    def _new_optimizer(self) -> Any:
        optimizer = self.shards.new_optimizer(self._task.make_optimizer, self.model)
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
        self.keep(model.state_dict(), model)
        self.validations_since = 0

    def keep(self, weights: Mapping[str, Tensor], model: ChangingWeights) -> None:
        """Copy those of some weights that this worker keeps of the model."""
        self.weights = {}  # The old ones are let go first.
        self.weights = {name: nests.snapshot(weights[name]) for name in model.held_names() if name in weights}

    def state_dict(self) -> dict[str, Any]:
        """Give all the fields."""
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the fields that `state_dict` gave."""
        vars(self).update(state)


def start_alike(state: TrainState, checkpoint: Checkpoint | None, worker: Worker) -> None:
    """Restore the checkpoint on every worker, or else give them rank 0's model."""
    worker.heartbeat.reach_exchange()
    if checkpoint is None:
        state.take_first_workers(worker)
        return
    with worker.heartbeat.checkpointing():
        if checkpoint.frozen:
            state.model.load_state_dict(_stored(checkpoint.frozen, worker), strict=False)
            state.frozen_digests = [each.sha256 for each in checkpoint.frozen]
        state.restore(_stored(checkpoint.tensors, worker), checkpoint.values)


def _stored(files: Sequence[Tensors], worker: Worker) -> dict[str, Tensor]:
    """Rank 0 reads a small state for all. Of a large one, each worker reads the tensors that it keeps."""
    tensors: dict[str, Tensor] = {}
    is_small = sum(each.size for each in files) <= tensor_files.SMALL_BYTES
    for number, each in enumerate(files):
        if is_small:
            tensors |= tensor_files.parsed(_broadcast(each.read, worker))
            continue
        if number % worker.collective.size == worker.collective.rank:
            each.check()
        tensors |= tensor_files.read(each.file)
    return tensors


def _broadcast(make: Callable[[], bytes], worker: Worker) -> bytes:
    """Give every worker the bytes that rank 0 makes."""
    data = make() if worker.is_first else b""
    if worker.collective.size == 1:
        return data
    device = worker.processor.device
    size = torch.tensor([len(data)], device=device)
    worker.collective.broadcast(size, "state size")
    buffer = torch.frombuffer(bytearray(data or int(size)), dtype=torch.uint8).to(device)
    worker.collective.broadcast(buffer, "state")
    return data or buffer.cpu().numpy().tobytes()
