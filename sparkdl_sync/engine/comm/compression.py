"""Ways to sum a bucket of gradients that send fewer bytes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from sparkdl_sync.engine.comm import exact as exact_sums
from sparkdl_sync.engine.comm.collective import Collective, sum_together
from sparkdl_sync.schedule import draws

# In an exact run the factors are whole numbers of this many to 1, and the gradients are coarser by as much.
_FACTOR_UNITS = 2.0**14


@dataclass(frozen=True)
class Bucket:
    """Views of one span of memory."""

    name: str
    whole: Tensor
    matrices: dict[str, Tensor]  # each parameter's gradient, with a row for each output
    extras: Tensor  # the end of `whole`, which is never compressed


class Float16:
    """Sums in half precision. The workers first agree on the largest scale at which no sum can overflow."""

    units = exact_sums.UNITS  # to 1, in an exact run's gradients

    def __init__(self, collective: Collective) -> None:
        self._collective = collective

    def sum(self, bucket: Bucket) -> None:
        gradients = bucket.whole[: len(bucket.whole) - len(bucket.extras)]
        bound = torch.stack(gradients.aminmax()).abs().max()
        sum_together([bound, bucket.extras], self._collective, f"{bucket.name}.scale")
        scale = (2.0**15 / bound.clamp(min=2.0**-60)).log2().floor().exp2()
        halves = gradients.mul_(scale).half()
        self._collective.start_sum(halves, bucket.name).wait()
        gradients.copy_(halves).div_(scale)


class PowerSgd:
    """Low-rank gradients with error feedback and a warm start (Vogels et al., arXiv 1905.13727).

    All that is sent is linear in a worker's gradient and error, so only their sums over the workers matter.
    `carried` is the state, which a checkpoint holds: each matrix's right factor, and its summed error.
    """

    units = exact_sums.UNITS / _FACTOR_UNITS

    def __init__(
        self, collective: Collective, carried: dict[str, Tensor], rank: int, seed: int, *, exact: bool
    ) -> None:
        self._collective = collective
        self._carried = carried
        self._rank = rank
        self._seed = seed
        self._exact = exact
        self._leave_errors_to_rank_0()

    def sum(self, bucket: Bucket) -> None:
        large = {name: m for name, m in bucket.matrices.items() if 2 * self._rank * sum(m.shape) <= m.numel()}
        small = [matrix for name, matrix in bucket.matrices.items() if name not in large]
        states = [self._state(name, gradient) for name, gradient in large.items()]
        errors = [error.add_(gradient) for (error, _), gradient in zip(states, large.values(), strict=True)]
        lefts = [error @ right for error, right in states]
        sum_together([*lefts, *small, bucket.extras], self._collective, f"{bucket.name}.left")
        lefts = list(map(self._orthonormal, lefts))
        rights = [(left.T @ error).T for left, error in zip(lefts, errors, strict=True)]
        sum_together(rights, self._collective, f"{bucket.name}.right")
        for gradient, (error, kept), left, right in zip(large.values(), states, lefts, rights, strict=True):
            torch.mm(left, right.T, out=gradient)
            self._feed_back(error, gradient)
            # A gradient of zero, as behind a batch norm whose scale starts at 0, has no direction to keep.
            kept.copy_(torch.where(right.any(), self._orthonormal(right), kept))

    def gather_errors(self) -> None:
        """Give rank 0 all that a checkpoint needs. Every worker calls this."""
        errors = [self._carried[name] for name in sorted(self._carried) if name.endswith("/error")]
        sum_together(errors, self._collective, "errors")
        self._leave_errors_to_rank_0()

    def _state(self, name: str, gradient: Tensor) -> tuple[Tensor, Tensor]:
        if f"{name}/error" not in self._carried:
            generator = torch.Generator().manual_seed(draws.stream_seed(self._seed, "compression", name))
            start = torch.randn(gradient.shape[1], self._rank, generator=generator).to(gradient)
            self._carried[f"{name}/right"] = self._orthonormal(start).contiguous()
            self._carried[f"{name}/error"] = torch.zeros_like(gradient)
        return self._carried[f"{name}/error"], self._carried[f"{name}/right"]

    def _orthonormal(self, factor: Tensor) -> Tensor:
        columns: Tensor = torch.linalg.qr(factor).Q
        return exact_sums.to_units_(columns, _FACTOR_UNITS) if self._exact else columns

    def _feed_back(self, error: Tensor, sent: Tensor) -> None:
        """Each worker takes its share of what was sent off its error. An exact run's shares are whole numbers."""
        workers = self._collective.size
        if self._exact:
            sent.div_(_FACTOR_UNITS**2).round_()
            # CUDA's plain division multiplies by the reciprocal, which can fall just short of a whole number.
            error.sub_((sent + self._collective.rank).div_(workers, rounding_mode="floor"))
        else:
            error.sub_(sent, alpha=1 / workers)

    def _leave_errors_to_rank_0(self) -> None:
        for name, tensor in self._carried.items():
            if self._collective.rank and name.endswith("/error"):
                tensor.zero_()


# Its `sum` leaves the same approximate sum of a bucket with every worker.
Compressor = Float16 | PowerSgd
