"""Writes report.html, which is one file with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from sparkdl_sync.config.metric_names import higher_is_better
from sparkdl_sync.formats.migrations.versions import read_versioned
from sparkdl_sync.report import predictions
from sparkdl_sync.report.charts import Chart, Line, colour, counting, lay_out
from sparkdl_sync.report.rendering import render
from sparkdl_sync.report.summary import PHASES, Summary, bottleneck, slow_workers, step_times, summarise, useful_batch
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, replacing
from sparkdl_sync.storage.replacing import Output, head

FILE_NAME = "report.html"
_REVIEW_VERSION = 1
_MOST_CLASSES = 20
_MOST_SETTINGS = 8
_MOST_ATTEMPTS = 100
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# A page from before there were receipts begins like this.
_PAGE_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
)
PAGE = Output("a report", kind="page", looks_like=lambda file: head(file, len(_PAGE_START)) == _PAGE_START.encode())


def shown(name: str, value: float) -> str:
    """Format a metric's value as its name suggests: a count, a percentage or a plain number."""
    if name.endswith("_count"):
        return f"{value:,}"
    return f"{value:.2%}" if name.endswith(("_top1", "_top5")) else f"{value:.4f}"


def write(folders: Sequence[RunFolder], out: Location) -> None:
    """Write the page about some runs. It replaces only an earlier page of ours."""
    replacing.write(out, PAGE, page(folders).encode(errors="replace"), private=True)  # It shows images and labels.


def write_in_run(folder: RunFolder) -> None:
    """Write a run's own report.html. A page that a user wrote or edited is no reason for the run to fail."""
    advice = "`report --out FILE` writes the page elsewhere."
    replacing.write_unless_refused(folder.root / FILE_NAME, PAGE, page([folder]).encode(errors="replace"), advice)


def page(folders: Sequence[RunFolder]) -> str:
    """Render the page about one run, or the one that compares several."""
    names = Counter(folder.root.name for folder in folders)
    runs = []
    for folder in folders:
        name = folder.root.name
        runs.append(summarise(folder, name if names[name] == 1 else str(folder.root)))
    header, rows = _overview(runs, folders)
    return render(
        "report.html",
        title=", ".join(run.name for run in runs),
        header=header,
        rows=rows,
        charts=charts(runs),
        runs=list(map(_details, runs, folders)),
        phase_colours={phase: colour(number) for number, phase in enumerate(PHASES)},
        most_classes=_MOST_CLASSES,
    )


def charts(runs: Sequence[Summary]) -> list[Chart]:
    """Lay out a chart of each kind of curve that the runs have, the most important first."""
    steps = counting("step", max(run.status["total_steps"] for run in runs))
    marked = steps._replace(best=runs[0].status["best_step"]) if len(runs) == 1 else steps

    def lines(key: str, label: str = "", *, second: bool = False) -> list[Line]:
        # A chart's second curve has another colour, or is dashed where colours tell the runs apart.
        if len(runs) == 1:
            return [Line(label, runs[0].curves[key], colour(1 if second else 0))]
        return [
            Line(f"{run.name} {label}".strip(), run.curves[key], colour(number), dashed=second)
            for number, run in enumerate(runs)
        ]

    def of_metric(key: str) -> Chart | None:
        if key == "val_top1":
            return lay_out("Validation accuracy", lines(key), marked, percent=True)
        return lay_out(key, lines(key), marked, from_zero=not higher_is_better(key))

    metrics = dict.fromkeys(key for run in runs for key in run.curves if key.startswith("val_"))
    left_out = {"val_loss", "val_top5"} | ({"val_mse"} if "val_rmse" in metrics else set())
    logged = {key for run in runs for key in run.curves if key.startswith("train_")} - {"train_loss"}
    drawn = [
        lay_out("Loss", lines("train_loss", "training") + lines("val_loss", "validation", second=True), marked),
        *(of_metric(key) for key in metrics if key not in left_out),
        *(lay_out(key, lines(key), steps) for key in sorted(logged)),
        lay_out("Learning rate", lines("lr"), steps),
        lay_out("Samples a second", lines("throughput"), steps),
    ]
    if any(run.curves["noise_scale"] for run in runs):
        batches = lines("noise_scale", "noise scale") + lines("batch_size", "batch used", second=True)
        drawn.append(lay_out("Largest useful batch", batches, steps, log=True))
    return [chart for chart in drawn if chart]


def _overview(runs: Sequence[Summary], folders: Sequence[RunFolder]) -> tuple[list[str], list[list[object]]]:
    """Give the header and the rows of a table of the main settings, those that differ, and the metrics."""
    settings = []
    for folder in folders:
        config = folder.config()
        settings.append(config.result_settings() | ({"batch_size": "auto"} if config.growth.enabled else {}))
    keys = [
        key
        for key, value in settings[0].items()
        if key in ("model", "batch_size", "epochs") or any(other[key] != value for other in settings)
    ][:_MOST_SETTINGS]
    names = list(dict.fromkeys(name for run in runs for name in run.status["metrics"] if name != "val_top5"))
    rows = []
    for run, own in zip(runs, settings, strict=True):
        metrics = run.status["metrics"]
        results = [shown(name, metrics[name]) if name in metrics else "" for name in names]
        rows.append([run.name, run.status["state"], f"{run.status['step']:,}", *(own[key] for key in keys), *results])
    return ["run", "state", "step", *keys, *names], rows


def _details(run: Summary, folder: RunFolder) -> dict[str, Any]:
    """Give what the page shows of each run below the charts."""
    times = step_times(run.times)
    is_reviewed = folder.review_file.exists() and run.status["state"] != "running"
    review = read_versioned(folder.review_file, _REVIEW_VERSION) if is_reviewed else None
    return {
        "name": run.name,
        "warnings": list(run.status["warnings"].values()),
        "useful_batch": useful_batch(run),
        "step_times": times,
        "bottleneck": bottleneck(times) if times else "",
        "slow_workers": list(slow_workers(times)),
        "remarks": list(filter(None, [_best(run, folder), *remarks(run.status)])),
        "review": review,
        "by_class": predictions.by_class(review, _MOST_CLASSES) if review else [],
        "review_chart": predictions.chart(review) if review else None,
        "confusion": _Confusion(review) if review else None,
        "attempts": list(map(_attempt_row, run.attempts[-_MOST_ATTEMPTS:])),
    }


def remarks(status: Mapping[str, Any]) -> Iterator[str]:
    """Say what a run's metrics are about, where their names do not."""
    if status["positive"] is not None:
        yield f"The positive class is {status['positive']}."
    if status["model_step"] is not None and status["state"] != "succeeded":
        yield f"The metrics are those of the model that is served, from step {status['model_step']:,}."


def _best(run: Summary, folder: RunFolder) -> str:
    """Say which epoch validated best, and whether its weights are the model's."""
    step = run.status["best_step"]
    if step not in run.epochs:
        return ""
    sentence = f"Epoch {run.epochs[step]:,} validated best, at step {step:,}."
    if run.status["stopped_early"]:
        sentence += f" Training stopped after epoch {run.status['epoch']:,}, for lack of any further gain."
    if folder.config().keeps_best and run.status["state"] == "succeeded":
        sentence += " The model and the metrics above are those of the best epoch."
    return sentence


class _Confusion:
    """A confusion matrix. Of many classes, only those in the most mistakes are `shown`."""

    def __init__(self, review: Mapping[str, Any]) -> None:
        self.counts = {(label, prediction): number for label, prediction, number in review["confusion"]}
        self._totals: Counter[int] = Counter()
        mistakes: Counter[int] = Counter()
        for (label, prediction), number in self.counts.items():
            self._totals[label] += number
            for index in (label, prediction):
                mistakes[index] += 0 if label == prediction else number
        self.shown = list(range(len(review["classes"])))
        if len(self.shown) > _MOST_CLASSES:
            self.shown = sorted(index for index, _ in mistakes.most_common(_MOST_CLASSES))

    def share(self, label: int, prediction: int) -> float:
        """Give the fraction of a label's samples that got this prediction."""
        return float(self.counts.get((label, prediction), 0) / max(self._totals[label], 1))


def _attempt_row(attempt: Mapping[str, Any]) -> list[object]:
    duration = tqdm.format_interval(attempt["ended"] - attempt["time"])
    ending = attempt["ending"].partition("\n")[0][:300]
    return [attempt["attempt"], f"{attempt['from_step']:,}", attempt["workers"], duration, ending]
