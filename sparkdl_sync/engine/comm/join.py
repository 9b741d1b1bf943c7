"""Chooses a back end for the whole gang, and joins it."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence

from sparkdl_sync.engine.comm.collective import Collective, Ring
from sparkdl_sync.engine.comm.neighbours import ThreePhase, meet
from sparkdl_sync.engine.comm.placement import Placement
from sparkdl_sync.errors import UsageError, first_line
from sparkdl_sync.runs.traffic import ALLOW_UNENCRYPTED, Protection


def join(placement: Placement, backend: str, say: Callable[[str], None], *, shared_memory: bool = False) -> Collective:
    """Join the gang. Without `shared_memory` all sums go over the back end, which a user's code may then call too."""
    rank_info = placement.rank_info
    ring = _choose(placement, backend, say)
    if rank_info.size == 1:
        return ring(placement, rank_info.leaders)
    # NCCL finds the links within a host itself, and its rings enter each host once.
    if not shared_memory or placement.cuda or len(rank_info.leaders) == rank_info.size:
        return ring(placement, ())
    if (neighbours := meet(placement)) is None:
        if rank_info.rank == 0:
            say("Workers on one host cannot share memory here, so all of them sum over the network.")
        return ring(placement, ())
    return ThreePhase(ring(placement, rank_info.leaders), neighbours)


def protection_of(collective: Collective, placement: Placement) -> Protection:
    """Say how the tensors that a gang exchanges are protected."""
    is_one_host = len(placement.rank_info.leaders) == 1
    if is_one_host and (collective.size == 1 or isinstance(collective, ThreePhase)):
        return "local"
    if _why_in_clear(collective.name, placement) is None:
        return "encrypted"
    return "local" if is_one_host else "clear"


def _choose(
    placement: Placement, backend: str, say: Callable[[str], None]
) -> Callable[[Placement, Sequence[int]], Ring]:
    if backend == "auto":
        # Rank 0 decides for all, because a gang split between back ends would wait for ever.
        if placement.rank_info.rank == 0:
            obstacle = _horovod_obstacle(placement)
            if obstacle:
                say(f"Using torch.distributed, because {obstacle}. {_fix(placement)} to use Horovod.")
            placement.rendezvous.put("backend", b"torch" if obstacle else b"horovod")
        backend = placement.rendezvous.get("backend").decode()
    if backend == "horovod" and (obstacle := _horovod_obstacle(placement)):
        raise UsageError(
            f"Cannot use Horovod on {placement.rank_info.host}: {obstacle}. {_fix(placement)}, or set backend=torch."
        )
    meet_sites_demand(backend, placement)
    if backend == "torch":
        from sparkdl_sync.engine.comm.torch_group import TorchGroup

        return TorchGroup
    from sparkdl_sync.engine.comm.horovod_ring import HorovodRing

    return HorovodRing


def meet_sites_demand(backend: str, placement: Placement) -> None:
    """Refuse to send tensors between hosts in clear, where the site demands encryption."""
    demand = placement.site.demanded_by
    if demand and len(placement.rank_info.leaders) > 1 and (reason := _why_in_clear(backend, placement)):
        raise UsageError(
            f"This Spark demands encryption ({demand}), and the gradients would cross the network in clear: {reason}. "
            f"To accept that risk, set {ALLOW_UNENCRYPTED}=true in Spark's settings."
        )


def _why_in_clear(backend: str, placement: Placement) -> str | None:
    """Say why a back end's tensors are not encrypted and how they could be, or give None if they are."""
    if placement.cuda:
        return "NCCL cannot encrypt. Keep the workers on one host, with --workers-per-executor"
    if backend == "torch":
        return "torch.distributed cannot encrypt. Use Horovod: `sparkdl-sync install-horovod`, and backend=horovod"
    from sparkdl_sync.engine.comm.horovod_ring import has_tls

    return None if has_tls() else f"this build of Horovod has no TLS. {_fix(placement)}"


def _fix(placement: Placement) -> str:
    command = "install-horovod --nccl" if placement.cuda else "install-horovod"
    return f"Run `sparkdl-sync {command}` in the workers' environment"


def _horovod_obstacle(placement: Placement) -> str | None:
    if importlib.util.find_spec("horovod") is None:
        return "Horovod is not installed"
    try:
        from sparkdl_sync.engine.comm import horovod_ring

        nccl = horovod_ring.has_nccl()
    except Exception as error:  # A build for another torch fails in several ways.
        return f"Horovod does not load with this torch ({first_line(error)})"
    return "Horovod was built without NCCL" if placement.cuda and not nccl else None
