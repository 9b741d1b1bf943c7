"""Starts every worker from the same state. Only rank 0 reads storage."""

from __future__ import annotations

import safetensors.torch
import torch
from torch import Tensor

from sparkdl_sync.engine.state import TrainState
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.runs.checkpoints import Checkpoint


def start_alike(state: TrainState, checkpoint: Checkpoint | None, worker: Worker) -> None:
    """Restore the checkpoint on every worker. Without one, they all take rank 0's model."""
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
