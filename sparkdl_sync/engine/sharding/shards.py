"""What a worker keeps and does at each level of sharding."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.comm import exact
from sparkdl_sync.engine.comm.buckets import in_pieces, piece_norms
from sparkdl_sync.engine.copying import copied
from sparkdl_sync.engine.deferred import in_memory_order
from sparkdl_sync.engine.optim.lazy_rows import sparse_tables
from sparkdl_sync.engine.sharding.meetings import Meetings, Weight
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.schedule.footprint import dealt

T = TypeVar("T")
_LEAST_OWNED_VECTOR = 2**16
_LEAST_GROUPS = 8


def shardable(model: nn.Module) -> dict[str, nn.Parameter]:
    """List the parameters that get an owner. Every worker keeps the others, which are small as a rule.

    cuDNN needs all of a recurrent layer's weights in one block of memory. A sparse table has an exchange of its own.
    """
    common = {each for layer in model.modules() if isinstance(layer, nn.RNNBase) for each in layer.parameters()}
    common.update(sparse_tables(model))
    return {
        name: each
        for name, each in model.named_parameters()
        if type(each) is nn.Parameter
        and each not in common
        and each.layout == torch.strided
        and each.numel() >= (1 if each.ndim > 1 else _LEAST_OWNED_VECTOR)
        and torch.empty_like(each, device="meta").stride() == each.stride()
    }


class Shards:
    """With `shard=none`, every worker keeps all the state."""

    is_divided = False  # whether a checkpoint needs every worker
    lends_weights = False

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def placed(self, model: nn.Module) -> nn.Module:
        """Give this worker's form of a new model, on its device."""
        return model.to(self._worker.processor.device)

    def twin(self, model: nn.Module) -> nn.Module:
        """Copy the placed model. The copy shares the frozen parameters, and has zeros for the others."""
        return copied(model, self._twins(model))

    def _twins(self, model: nn.Module) -> dict[Tensor, Tensor]:
        plain = [each for each in model.parameters() if each not in self.lent]
        twins: dict[Tensor, Tensor] = {each: copy.deepcopy(each) if each.requires_grad else each for each in plain}
        for each in plain:
            if each.requires_grad:
                twins[each].detach().zero_()
        return twins

    @property
    def lent(self) -> Mapping[Tensor, Weight]:
        """The model's parameters whose values only their owners keep."""
        return {}

    def masters(self, model: nn.Module) -> dict[str, Tensor]:
        """Give the tensors that the optimizer takes, by name."""
        lent = self.lent
        return {name: lent[each].master if each in lent else each for name, each in model.named_parameters()}

    def new_optimizer(self, make: Callable[[nn.Module], Any], model: nn.Module) -> Any:
        return make(model)

    def updates(self, master: Tensor) -> bool:
        """Tell whether this worker's optimizer updates a tensor."""
        return True

    def rounds(self, passes: Sequence[T]) -> Iterator[T]:
        """Yield this worker's passes over the model. Every worker goes through its own, to the end."""
        yield from passes

    def lending(self) -> contextlib.AbstractContextManager[None]:
        """Let any worker use the model within the block, which all of them enter."""
        return contextlib.nullcontext()

    def summed(self, *, fills_unused: bool) -> list[Tensor]:
        """After the rounds of a step, give the gradients that only this worker has."""
        return []

    def norms(self) -> list[Tensor]:
        """Give the norms of the pieces of all the workers' `summed` gradients."""
        return []

    def update(self, optimizer: Any, scaler: Any, norm: Callable[[], Tensor]) -> None:
        """Take the optimizer's step. `norm` gives that of the whole gradient."""
        scaler.step(optimizer)


class _Owned(Shards):
    is_divided = True

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker)
        self._rank = worker.collective.rank
        self._owners: dict[Tensor, int] = {}  # by master

    def _dealt(self, parameters: Sequence[nn.Parameter]) -> dict[Tensor, int]:
        owners: dict[Tensor, int] = {}
        for is_trained in (True, False):
            alike = [each for each in parameters if each.requires_grad == is_trained]
            owners |= zip(alike, dealt([each.nbytes for each in alike], self._worker.collective.size), strict=True)
        return owners

    def new_optimizer(self, make: Callable[[nn.Module], Any], model: nn.Module) -> Any:
        """It has every parameter, in the same order on all workers, and passes over those that have no gradient."""
        optimizer = make(model)
        places: dict[Tensor, int] = {each: place for place, each in enumerate(model.parameters())}
        for group in optimizer.param_groups:
            group["params"].sort(key=places.__getitem__)
        for master in self._owners:
            if not self.updates(master):
                optimizer.state.pop(master, None)
        return optimizer

    def updates(self, master: Tensor) -> bool:
        return self._owners.get(master, self._rank) == self._rank

    def update(self, optimizer: Any, scaler: Any, norm: Callable[[], Tensor]) -> None:
        if scaler.is_enabled():
            # Any worker's overflow shows in the norm, which the scaler is given as one more gradient.
            whole = norm()
            witness = torch.empty_like(whole)
            witness.grad = whole
            scaler.unscale_(SimpleNamespace(param_groups=[*optimizer.param_groups, {"params": [witness]}]))
            if not whole.isfinite():
                return
        strides = {master: master.stride() for master in self._owners}
        optimizer.step()
        # An optimizer may assign to `data`, and weights travel in the order of their memory.
        for master, stride in strides.items():
            if master.stride() != stride:
                master.data = master.new_empty_strided(master.shape, stride).copy_(master.detach())


class OptimizerShards(_Owned):
    """Every worker keeps the weights and their gradient. An owner keeps the moments, updates, and sends the result."""

    def placed(self, model: nn.Module) -> nn.Module:
        model = super().placed(model)
        self._owners = self._dealt([each for each in shardable(model).values() if each.requires_grad])
        return model

    def update(self, optimizer: Any, scaler: Any, norm: Callable[[], Tensor]) -> None:
        of_others = {each: each.grad for each in self._owners if not self.updates(each)}
        for parameter in of_others:
            parameter.grad = None
        super().update(optimizer, scaler, norm)
        for parameter, gradient in of_others.items():
            parameter.grad = gradient
        self._worker.heartbeat.reach_exchange()
        started = [
            self._worker.collective.start_broadcast(in_memory_order(parameter), f"weight {number}", owner)
            for number, (parameter, owner) in enumerate(self._owners.items())
        ]
        for pending in started:
            pending.wait()


class AllShards(_Owned):
    """An owner alone keeps a weight, its gradient, its moments, its average and its best values."""

    lends_weights = True

    def __init__(self, worker: Worker, config: RunConfig) -> None:
        super().__init__(worker)
        self._config = config
        self._lent: dict[Tensor, Weight] = {}

    def placed(self, model: nn.Module) -> nn.Module:
        named = shardable(model)
        owners = self._dealt(list(named.values()))
        size = min(self._config.exchange.bucket_mb * 2**20, sum(each.nbytes for each in owners) / _LEAST_GROUPS)
        self._meetings = Meetings(self._worker, size, self._config)
        weights = {each: self._weight(name, each, owners[each]) for name, each in named.items()}
        self._meetings.add(list(weights.values()))
        self._lent = {weight.parameter: weight for weight in weights.values()}
        self._trained = [weight for weight in weights.values() if weight.master.requires_grad]
        self._owners = {weight.master: weight.owner for weight in weights.values()}
        return super().placed(copied(model, {each: weight.parameter for each, weight in weights.items()}))

    def _weight(self, name: str, given: Tensor, owner: int) -> Weight:
        return Weight(self._meetings, name, given, owner, is_own=owner == self._rank)

    @property
    def lent(self) -> Mapping[Tensor, Weight]:
        return self._lent

    def _twins(self, model: nn.Module) -> dict[Tensor, Tensor]:
        zeros = {each: torch.zeros_like(each.master, requires_grad=True) for each in self._trained}
        twins = {each: self._weight(each.name, given, each.owner) for each, given in zeros.items()}
        self._meetings.add(list(twins.values()))
        return super()._twins(model) | {each: twins.get(own, own).parameter for each, own in self._lent.items()}

    def new_optimizer(self, make: Callable[[nn.Module], Any], model: nn.Module) -> Any:
        masters = dict(zip(model.parameters(), self.masters(model).values(), strict=True))
        return super().new_optimizer(make, copied(model, masters | {each: each for each in model.buffers()}))

    def rounds(self, passes: Sequence[T]) -> Iterator[T]:
        return self._meetings.rounds(passes)

    def lending(self) -> contextlib.AbstractContextManager[None]:
        return self._meetings.opened()

    def summed(self, *, fills_unused: bool) -> list[Tensor]:
        for weight in self._trained:
            total, weight.total = weight.total, None
            if total is not None and self._config.exact:
                total = exact.from_units_(total).float().add_(0.0)  # A sum that starts at zero is never -0.
            is_filled = total is None and fills_unused and weight.held is not None
            weight.master.grad = weight.blank().zero_() if is_filled else total
        return [weight.master.grad for weight in self._trained if weight.master.grad is not None]

    def norms(self) -> list[Tensor]:
        """Each worker fills in its own, so a sum gathers."""
        counts = [len(in_pieces(weight.master, self._meetings.device)) for weight in self._trained]
        norms = torch.zeros(sum(counts), dtype=torch.float64, device=self._meetings.device)
        for weight, own in zip(self._trained, norms.split(counts) if counts else (), strict=True):
            if weight.master.grad is not None:
                own.copy_(piece_norms(in_pieces(weight.master.grad)))
        self._worker.collective.start_sum(norms, "norms").wait()
        return [norms]

    def update(self, optimizer: Any, scaler: Any, norm: Callable[[], Tensor]) -> None:
        super().update(optimizer, scaler, norm)
        for weight in self._trained:
            weight.master.grad = None
