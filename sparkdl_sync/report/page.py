"""report.html: one file with no script and nothing to fetch. Every name in it is escaped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from tqdm import tqdm

from sparkdl_sync.console import say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.report.charts import COLOURS, Line, chart
from sparkdl_sync.report.summary import PHASES, Summary, bottleneck, summarise, useful_batch
from sparkdl_sync.resources import PACKAGE
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import Output, head, require_replaceable
from sparkdl_sync.storage.versions import read_versioned

FILE_NAME = "report.html"
_REVIEW_VERSION = 1
_MOST_CLASSES = 20
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# Our pages are recognised by this, so a release that changes it must still know the old one.
_PAGE_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
)
PAGE = Output("a report", lambda file: head(file, len(_PAGE_START)) == _PAGE_START.encode())


def shown(name: str, value: float) -> str:
    if name.endswith("_count"):
        return f"{value:,}"
    return f"{value:.2%}" if name.endswith(("_top1", "_top5")) else f"{value:.4f}"


def write(folders: Sequence[RunFolder], out: Location) -> None:
    """Write the page about some runs. It replaces only an earlier page of ours."""
    place = require_replaceable(out, PAGE)
    place.parent.require_writable()
    place.write(page(folders).encode(errors="replace"))


def write_in_run(folder: RunFolder) -> None:
    """Write a run's own report.html. A user's file of that name is no reason for the run to fail."""
    out = folder.root / FILE_NAME
    try:
        place = require_replaceable(out, PAGE)
    except UsageError:
        say(f"Left {out} alone, because sparkdl-sync did not write it. `report --out FILE` writes the page elsewhere.")
    else:
        place.write(page([folder]).encode(errors="replace"))


def page(folders: Sequence[RunFolder]) -> str:
    names = [folder.root.name for folder in folders]
    runs = [summarise(f, n if names.count(n) == 1 else str(f.root)) for f, n in zip(folders, names, strict=True)]
    body = [_overview(runs, folders), f'<div class="charts">{"".join(charts(runs))}</div>']
    for run, folder in zip(runs, folders, strict=True):
        of = f": {escape(run.name)}" * (len(runs) > 1)
        body += [f"<h2>The batch size{of}</h2><p>{sentence}</p>"] if (sentence := useful_batch(run)) else []
        body += [f"<h2>Where a step's time goes{of}</h2>", _times(run)] if run.times else []
        if folder.review_file.exists() and run.status["state"] != "running":
            review = read_versioned(folder.review_file, _REVIEW_VERSION)
            body += [f"<h2>Confusion at step {review['step']:,}{of}</h2>", _confusion(review)]
            body += [f"<h2>The worst mistakes{of}</h2>", _mistakes(review)] if review["worst"] else []
        body += [f"<h2>Attempts{of}</h2>", _attempts(run)]
    return framed(", ".join(run.name for run in runs), body)


def framed(title: str, body: Iterable[str]) -> str:
    style = (PACKAGE / "report" / "report.css").read_text()
    title = escape(title)
    return f"{_PAGE_START}<title>{title}</title><style>{style}</style><h1>{title}</h1>{''.join(body)}</html>\n"


def charts(runs: Sequence[Summary], most: int | None = None) -> list[str]:
    steps = max(run.status["total_steps"] for run in runs)
    alone = len(runs) == 1

    def lines(key: str, label: str = "", *, second: bool = False) -> list[Line]:
        return [
            Line(
                f"{'' if alone else run.name} {label}".strip(),
                run.curves[key],
                COLOURS[(n + (second and alone)) % len(COLOURS)],
                second and not alone,
            )
            for n, run in enumerate(runs)
        ]

    others = sorted(
        {key for run in runs for key in run.curves if key.startswith("val_")} - {"val_loss", "val_top1", "val_top5"}
    )
    noise = lines("noise_scale", "noise scale")
    drawn = [
        chart("Loss", lines("train_loss", "training") + lines("val_loss", "validation", second=True), steps),
        chart("Validation accuracy", lines("val_top1"), steps, percent=True),
        *(chart(key, lines(key), steps) for key in others),
        chart("Learning rate", lines("lr"), steps),
        chart("Samples a second", lines("throughput"), steps),
        chart("Largest useful batch", noise + lines("batch_size", "batch used", second=True), steps, log=True)
        if any(line.points for line in noise)
        else "",
    ]
    return list(filter(None, drawn))[:most]


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

    return f'<div class="wide"><table>{line("th", header)}{"".join(line("td", row) for row in rows)}</table></div>'


def _overview(runs: Sequence[Summary], folders: Sequence[RunFolder]) -> str:
    configs = [folder.config() for folder in folders]
    settings = [c.result_settings() | ({"batch_size": "auto"} if c.growth.enabled else {}) for c in configs]
    keys = [
        k
        for k in settings[0]
        if k in ("model", "batch_size", "epochs") or any(s[k] != settings[0][k] for s in settings)
    ][:8]
    metrics = list(dict.fromkeys(name for run in runs for name in run.status["metrics"] if name != "val_top5"))
    rows = [
        [run.name, run.status["state"], f"{run.status['step']:,}", *(own[key] for key in keys)]
        + [shown(name, run.status["metrics"][name]) if name in run.status["metrics"] else "" for name in metrics]
        for run, own in zip(runs, settings, strict=True)
    ]
    return table(["run", "state", "step", *keys, *metrics], rows)


def _times(run: Summary) -> str:
    each = [[1000 * worker[phase] / max(worker["steps"], 1) for phase in PHASES] for worker in run.times]
    longest = max(map(sum, each)) or 1
    rows = []
    for rank, (worker, phases) in enumerate(zip(run.times, each, strict=True)):
        bar = "".join(
            f'<span style="width:{ms / longest:.1%};background:{c}"></span>'
            for ms, c in zip(phases, COLOURS, strict=False)
        )
        cells = "".join(f"<td>{ms:,.1f}</td>" for ms in phases)
        rows.append(
            f'<tr><td>{rank}</td><td>{escape(worker["host"])}</td>{cells}<td><div class="bar">{bar}</div></td></tr>'
        )
    keys = "".join(
        f'<th><span style="color:{c}">&#9632;</span> {p}, ms</th>' for p, c in zip(PHASES, COLOURS, strict=False)
    )
    header = f"<tr><th>rank</th><th>host</th>{keys}<th></th></tr>"
    return f'<p>{bottleneck(run.times)}</p><div class="wide"><table>{header}{"".join(rows)}</table></div>'


def _confusion(review: Mapping[str, Any]) -> str:
    classes = review["classes"]
    counts = {(label, given): number for label, given, number in review["confusion"]}
    totals: Counter[int] = Counter()
    errors: Counter[int] = Counter()
    for (label, given), number in counts.items():
        totals[label] += number
        errors.update(dict.fromkeys((label, given), number * (label != given)))
    many = len(classes) > _MOST_CLASSES
    kept = sorted(index for index, _ in errors.most_common(_MOST_CLASSES)) if many else range(len(classes))
    rows = []
    for label in kept:
        cells = ""
        for given in kept:
            share = counts.get((label, given), 0) / max(totals[label], 1)
            colour = (
                f"rgba(0,114,178,{0.55 * share:.2f})" if label == given else f"rgba(213,94,0,{0.7 * share**0.5:.2f})"
            )
            cells += f'<td style="background:{colour}">{counts.get((label, given), "")}</td>'
        rows.append(f"<tr><th>{escape(classes[label][:40])}</th>{cells}</tr>")
    turned = ' style="writing-mode:vertical-rl;padding:4px"' * (len(kept) > 8)
    header = "".join(f"<th{turned}>{escape(classes[given][:24])}</th>" for given in kept)
    note = (
        "Rows are the labels, and columns the predictions."
        + f" These are the {_MOST_CLASSES} most confused classes." * many
    )
    matrix = f'<table class="matrix"><tr><th></th>{header}</tr>{"".join(rows)}</table>'
    return f'<p><small>{note}</small></p><div class="wide">{matrix}</div>'


def _mistakes(review: Mapping[str, Any]) -> str:
    classes = review["classes"]
    figures = [
        f'<figure><img alt="{escape(m["id"])}" src="data:image/jpeg;base64,{escape(m["jpeg"])}"><figcaption>'
        f"<b>{escape(classes[m['label']])}</b>, taken for {escape(classes[m['prediction']])} ({m['probability']:.0%})"
        f"<br><small>{escape(m['id'])}</small></figcaption></figure>"
        for m in review["worst"]
    ]
    return f'<div class="pictures">{"".join(figures)}</div>'


def _attempts(run: Summary) -> str:
    rows = [
        [
            a["attempt"],
            f"{a['from_step']:,}",
            a["workers"],
            tqdm.format_interval(a["ended"] - a["time"]),
            a["ending"].partition("\n")[0][:300],
        ]
        for a in run.attempts[-100:]
    ]
    return table(["attempt", "from step", "workers", "time", "how it ended"], rows)
