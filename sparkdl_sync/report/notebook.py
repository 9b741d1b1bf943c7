"""A live progress bar and loss curve in Jupyter, in plain HTML, so that no extension is needed."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

from sparkdl_sync.report import page
from sparkdl_sync.report.rendering import render
from sparkdl_sync.report.summary import Smoother, Summary, summarise
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.messages import ComputingFeatures, Message, StepTaken, Validated

_REDRAW_SECONDS = 0.7


def in_notebook() -> bool:
    """Tell whether this process is a Jupyter kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None) is not None


def run_html(folder: RunFolder) -> str:
    """Render a stored run's state, metrics and first two charts."""
    run = summarise(folder, str(folder.root))
    metrics = run.status["metrics"]
    header = ["run", "state", "step", *metrics]
    row = [run.name, run.status["state"], f"{run.status['step']:,}", *map(page.shown, metrics, metrics.values())]
    warnings = run.status["warnings"].values()
    return render("notebook.html", header=header, rows=[row], charts=page.charts([run])[:2], warnings=warnings)


class LiveView:
    """A display that follows a training as it goes. One serves a whole call, across its attempts."""

    def __init__(self, status: dict[str, Any]) -> None:
        from IPython.display import display

        self._run = Summary("", status)
        self._loss = Smoother(self._run.curves["train_loss"], self._total)
        self._step = 0
        self._note = "Starting the workers."
        self._drawn = 0.0
        self._first: tuple[int, float] | None = None  # the first step that was seen, and when
        self._handle: Any = display(self._content(), raw=True, display_id=True)  # type: ignore[no-untyped-call, unused-ignore]

    @property
    def _total(self) -> int:
        return int(self._run.status["total_steps"])

    def show(self, message: Message) -> None:
        """Take in a worker's message, and redraw if it is time to."""
        now = time.monotonic()
        if isinstance(message, StepTaken) and message.step > self._step:
            self._step = message.step
            self._first = self._first or (message.step, now)
            self._loss.add(message.step, message.train_loss)
            first_step, first_time = self._first
            rate = (self._step - first_step) / max(now - first_time, 1e-3)
            left = f", {tqdm.format_interval((self._total - self._step) / rate)} left" if rate else ""
            self._note = (
                f"epoch {message.epoch}, step {self._step:,} of {self._total:,}, loss {message.train_loss:.3f}{left}"
            )
        elif isinstance(message, Validated):
            for key, value in message.metrics.items():
                if key.startswith("val_") and key != "val_count":
                    self._run.curves[key].append((message.step, value))
        elif isinstance(message, ComputingFeatures):
            self._note = f"computing features: {message.done:,} images done"
        if now - self._drawn > _REDRAW_SECONDS:
            self.draw()

    def draw(self) -> None:
        """Redraw the display now."""
        self._drawn = time.monotonic()
        self._handle.update(self._content(), raw=True)

    def _content(self) -> dict[str, str]:
        charts = page.charts([self._run])[:2]
        html = render("notebook.html", step=self._step, total=self._total, note=self._note, charts=charts)
        return {"text/html": html, "text/plain": self._note}
