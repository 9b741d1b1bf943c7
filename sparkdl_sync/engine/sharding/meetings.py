"""Lends weights to the workers that do not own them, and brings their gradients back.

Workers need not use the same weights in the same order. Whenever one lacks a weight, all of them meet, add up their
requests and serve every one. A worker with nothing to compute only goes to the meetings.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.engine.comm import exact
from sparkdl_sync.engine.comm.collective import Pending
from sparkdl_sync.engine.deferred import Deferred, Source, in_memory_order
from sparkdl_sync.engine.worker import Worker
from sparkdl_sync.errors import UsageError

T = TypeVar("T")
# The groups that a worker keeps: the one in use, the one before, and the one that it expects to need next.
_GROUPS_KEPT = 3


class Weight(Source):
    """A parameter that only its owner keeps. The model has `parameter`, and the optimizer `master`."""

    def __init__(self, meetings: Meetings, name: str, given: Tensor, owner: int, *, is_own: bool) -> None:
        self.name = name
        self.owner = owner
        self.group = 0
        self.number = 0
        self._meetings = meetings
        device = meetings.device
        self.master = nn.Parameter(given.detach().to(device if is_own else "meta"), given.requires_grad)
        self._is_own = is_own
        self.parameter = nn.Parameter(Deferred.of(self, given, device), given.requires_grad)
        self.total: Tensor | None = None  # of its gradients so far, with the owner

    @property
    def held(self) -> Tensor | None:
        return self.master.detach() if self._is_own else None

    def read(self) -> Tensor:
        return self.master.detach() if self._is_own and not self._meetings.are_open else self._meetings.borrow(self)

    def check_write(self) -> None:
        if self._meetings.are_open:
            raise UsageError(
                f"The model or the step writes to {self.name}, which with shard=all is another worker's. "
                "Keep that state in a buffer, or set shard=optimizer."
            )

    def blank(self) -> Tensor:
        like = self.master
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._meetings.device)


class Meetings:
    """Weights travel in groups of neighbours, of about `group_bytes`."""

    def __init__(self, worker: Worker, group_bytes: float, config: RunConfig) -> None:
        self.device = worker.processor.device
        self.are_open = False
        self._collective = worker.collective
        self._heartbeat = worker.heartbeat
        self._group_bytes = group_bytes
        self._config = config
        self._weights: list[Weight] = []
        self._groups: list[list[Weight]] = []
        self._borrowed: dict[int, dict[Weight, Tensor]] = {}  # by group, the latest last
        self._recent = (-1, -1)  # the last two groups that were used
        self._followers: dict[tuple[int, int], int] = {}  # the group that has come after each such pair
        self._gradients: dict[Weight, Tensor] = {}  # that are yet to leave
        self._offered: set[Weight] = set()  # in this pass
        self._in_flight: list[tuple[Pending, Callable[[], None]]] = []
        self._arriving: set[int] = set()

    def add(self, weights: Sequence[Weight]) -> None:
        """Take a model's weights, in the order of its layers."""
        filled = self._group_bytes
        for weight in weights:
            if filled + weight.master.nbytes > self._group_bytes:
                self._groups.append([])
                filled = 0
            filled += weight.master.nbytes
            weight.group = len(self._groups) - 1
            weight.number = len(self._weights)
            self._groups[-1].append(weight)
            self._weights.append(weight)
            if weight.parameter.requires_grad:
                weight.parameter.register_post_accumulate_grad_hook(functools.partial(self._offer, weight))

    def rounds(self, passes: Sequence[T]) -> Iterator[T]:
        """Yield a worker's passes, and end when every worker has done its own. All begin each round together."""
        self.are_open = True
        for index, each in enumerate(passes, 1):
            yield each
            self._end_round(has_more=index < len(passes))
        if not passes:
            self._end_round(has_more=False)
        self.are_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Let any worker use any weight within the block, which all of them enter."""
        for _ in self.rounds([None]):
            yield

    def borrow(self, weight: Weight) -> Tensor:
        """Give a weight's values, and start to fetch the group that followed it last time."""
        if not self.are_open:
            raise UsageError(f"With shard=all, {weight.name} can be read only in a pass. Set shard=optimizer.")
        group = weight.group
        if group != self._recent[1]:
            self._followers[self._recent] = group
            self._recent = (self._recent[1], group)
            needed = dict.fromkeys([group, self._followers.get(self._recent, group)])
            self._borrowed |= {each: self._borrowed.pop(each) for each in needed if each in self._borrowed}
            if wanted := [each for each in needed if each not in self._borrowed]:
                for oldest in list(self._borrowed)[: len(wanted) - _GROUPS_KEPT]:
                    del self._borrowed[oldest]
                self._meet(wanted, is_busy=True)
            if group in self._arriving:
                self._finish()
        return self._borrowed[group][weight]

    def _offer(self, weight: Weight, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        parameter.grad = None
        if weight in self._offered and self._config.growth.enabled:
            raise UsageError(
                f"batch_size=auto measures whole gradients, and that of {weight.name} comes in parts, which shard=all "
                "has no room to add up. Give its checkpoints use_reentrant=False, or set a batch_size."
            )
        self._offered.add(weight)
        if weight in self._gradients or sum(each.nbytes for each in self._gradients.values()) >= self._group_bytes:
            self._meet([], is_busy=True)
        self._gradients[weight] = (
            gradient if gradient.stride() == weight.master.stride() else weight.blank().copy_(gradient)
        )

    def _end_round(self, *, has_more: bool) -> None:
        self._borrowed.clear()
        self._offered.clear()
        self._recent = (-1, -1)
        while True:
            is_any_busy, has_any_more = self._meet([], is_busy=False, has_more=has_more)
            if not is_any_busy and (has_more or not has_any_more):
                break
        self._finish()

    def _meet(self, wanted: Sequence[int], *, is_busy: bool, has_more: bool = False) -> tuple[bool, bool]:
        """Start all that any worker asks for. Tell whether any is in a pass, and whether any has another to come."""
        self._finish()
        # On the CPU, so that reading them does not make a GPU wait.
        requests = torch.zeros(2 + len(self._groups) + len(self._weights), dtype=torch.int32, device="cpu")
        flags, of_groups, of_gradients = np.split(requests.numpy(), [2, 2 + len(self._groups)])
        flags[:] = is_busy, has_more
        of_groups[list(wanted)] = 1
        of_gradients[[weight.number for weight in self._gradients]] = 1
        self._heartbeat.reach_exchange()
        self._collective.start_sum(requests, "requests").wait()
        for number in of_gradients.nonzero()[0]:
            self._start_sum(self._weights[number])
        for count, group in enumerate(of_groups.nonzero()[0].tolist()):
            if count >= _GROUPS_KEPT:  # Workers have gone their own ways, and all their wishes might not fit.
                self._finish()
            values = {weight: self._start_loan(weight) for weight in self._groups[group]}
            if group in wanted:
                self._borrowed[group] = values
                self._arriving.add(group)
        return bool(flags[0]), bool(flags[1])

    def _start_loan(self, weight: Weight) -> Tensor:
        values = weight.blank() if weight.held is None else weight.held
        content = in_memory_order(values).view(torch.uint8)
        pending = self._collective.start_broadcast(content, f"weight {weight.number}", weight.owner)
        self._in_flight.append((pending, lambda: None))
        return values

    def _start_sum(self, weight: Weight) -> None:
        gradient = self._gradients.pop(weight) if weight in self._gradients else weight.blank().zero_()
        if self._config.exact:
            gradient = exact.to_units_(gradient).double()

        def keep() -> None:
            if weight.held is not None:
                weight.total = gradient if weight.total is None else weight.total.add_(gradient)

        pending = self._collective.start_sum_for(in_memory_order(gradient), f"gradient {weight.number}", weight.owner)
        self._in_flight.append((pending, keep))

    def _finish(self) -> None:
        for pending, then in self._in_flight:
            pending.wait()
            then()
        self._in_flight.clear()
        self._arriving.clear()
