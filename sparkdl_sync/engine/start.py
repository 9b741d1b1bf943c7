"""Starts every worker from the same state. Only rank 0 reads storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import safetensors.torch
import torch

from sparkdl_sync.console import some
from sparkdl_sync.engine.comm.collective import Collective
from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.task import Task
from sparkdl_sync.tasks.adoption import adopt
from sparkdl_sync.worker.jobs import TrainingJob


def start_alike(
    state: TrainState,
    job: TrainingJob,
    task: Task,
    collective: Collective,
    device: torch.device,
    say: Callable[[str], None],
) -> None:
    """From the checkpoint, or else from another run's weights, or else from rank 0's new ones."""
    data = b""
    checkpoint = job.checkpoint
    if collective.rank == 0:
        if checkpoint is None and job.start_weights and job.config.finetune.mode != "head":
            kept = adopt(state.model, job.start_weights, job.subject.classes, task.head)
            if job.config.init_from:
                say(f"Starting from {job.config.init_from}{_last_layer_notice(kept, job.subject.classes)}.")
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


def _last_layer_notice(kept: Sequence[str], classes: Sequence[str]) -> str:
    if len(kept) == len(classes):
        return ""
    if not kept:
        return ", with a new last layer"
    return f", with new weights for {some([name for name in classes if name not in kept])}"
