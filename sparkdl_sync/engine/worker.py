"""What one worker has to work with."""

from __future__ import annotations

from dataclasses import dataclass, field

from sparkdl_sync.engine.comm.collective import Alone, Collective
from sparkdl_sync.engine.device import Processor
from sparkdl_sync.engine.heartbeat import Heartbeat
from sparkdl_sync.runs.messages import Notice, Send


@dataclass(frozen=True)
class Worker:
    """By default a worker has no peers, and no driver listens to it."""

    processor: Processor
    collective: Collective = field(default_factory=Alone)
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    send: Send = lambda _: None

    @property
    def is_first(self) -> bool:
        """Whether this is rank 0, which reports and writes for the gang."""
        return self.collective.rank == 0

    def notify(self, text: str) -> None:
        """Tell the user something once, however many workers and attempts have it to say."""
        self.send(Notice(text, once=True))
