"""Starts every worker from the same state. Only rank 0 reads storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import safetensors.torch
import torch
from torch import nn

from sparkdl_sync.comm.collective import Collective
from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.start_weights import StartWeights
from sparkdl_sync.tasks.task import Task
from sparkdl_sync.train.jobs import TrainingJob
from sparkdl_sync.train.state import TrainState


def start_alike(
    state: TrainState,
    job: TrainingJob,
    task: Task,
    collective: Collective,
    device: torch.device,
    say: Callable[[str], None],
) -> None:
    """From the checkpoint, or else from another run's weights, or else from rank 0's new ones."""
    data, checkpoint = b"", job.checkpoint
    if collective.rank == 0:
        if checkpoint is None and job.start_weights and job.config.finetune.mode != "head":
            is_new = adopt(state.model, job.start_weights, job.subject.classes, task.head)
            if job.config.init_from:
                say(f"Starting from {job.start_weights.file}" + (", with a new last layer." if is_new else "."))
        data = checkpoint.read() if checkpoint else safetensors.torch.save(state.model_tensors())
    size = torch.tensor([len(data)], device=device)
    collective.broadcast(size, "state size")
    buffer = torch.frombuffer(bytearray(data or int(size)), dtype=torch.uint8).to(device)
    collective.broadcast(buffer, "state")
    tensors = safetensors.torch.load(buffer.cpu().numpy().tobytes())
    if checkpoint:
        state.restore(tensors, checkpoint.values)
    else:
        state.load_model(tensors)
        # An optimizer may copy the weights when it is made.
        state.optimizer = task.build_optimizer(state.model)


def adopt(model: nn.Module, weights: StartWeights, classes: Sequence[str], head: str) -> bool:
    """Whether the last layer was left as it was, because the weights are for other classes."""
    prefix = f"{head}."
    try:
        given = safetensors.torch.load(weights.file.read())
    except safetensors.SafetensorError as error:
        raise UsageError(f"{weights.file} is damaged ({error}). Give init_from other weights.") from None
    own, given = model.state_dict(), {name.removeprefix("model/"): tensor for name, tensor in given.items()}
    misfits = [name for name in own if name not in given or given[name].shape != own[name].shape]
    if body := [name for name in misfits if not name.startswith(prefix)]:
        raise UsageError(f"The weights do not fit this model, at {body[0]}. Set model to its architecture.")
    new_head = bool(misfits) or weights.classes not in (None, tuple(classes))
    model.load_state_dict({name: own[name] if new_head and name.startswith(prefix) else given[name] for name in own})
    return new_head
