"""Has Chromium, TensorBoard and MLflow read what `report` writes, and prints what they saw."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sparkdl_sync as sds
from sparkdl_sync.cli import main

run, other, out = map(Path, sys.argv[1:])
store = f"sqlite:///{out}/mlflow.db"
with contextlib.redirect_stdout(sys.stderr):
    for _ in range(2):
        assert (
            main(["report", str(run), str(other), "--out", str(out), "--tensorboard", f"{out}/logs", "--mlflow", store])
            == 0
        )

board, client = EventAccumulator(str(out / "logs" / run.name)).Reload(), MlflowClient(store)
runs = client.search_runs([client.get_experiment_by_name("sparkdl-sync").experiment_id])
copy = next(found for found in runs if found.info.run_name == run.name)
seen = {
    "tensorboard": [[point.step, point.value] for point in board.Scalars("train_loss")],
    "mlflow": sorted([point.step, point.value] for point in client.get_metric_history(copy.info.run_id, "train_loss")),
    "mlflow runs": [len(runs), copy.info.status, copy.data.params["model"]],
}

for steps in (3, 7):
    table = pd.DataFrame({"x": [n / 7 for n in range(200)], "label": ["a", "b"] * 100})
    tracked = sds.fit("tabular", data=table, run=out / "tracked", max_steps=steps, workers=1, track="tensorboard")
seen["tracked"] = [
    point.step for point in EventAccumulator(f"{tracked.path}/tensorboard").Reload().Scalars("train_loss")
]

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    for name, file in (("one", run / "report.html"), ("two", out / "report.html")):
        page, requests = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request, requests=requests: requests.append(request.url.partition(":")[0]))
        page.goto(file.as_uri())
        seen[name] = page.evaluate(
            """() => ({
                text: document.body.innerText,
                injected: document.querySelectorAll("script, marquee").length,
                pictures: [...document.images].map(image => image.naturalWidth),
                lines: Object.fromEntries([...document.querySelectorAll("svg")].map(
                    svg => [svg.ariaLabel, svg.querySelectorAll("polyline").length])),
                matrix: [...document.querySelector(".matrix").querySelectorAll("td")].map(cell => +cell.innerText),
                overflows: document.documentElement.scrollWidth > innerWidth,
            })"""
        ) | {"requests": sorted(set(requests) - {"data"})}
print(json.dumps(seen))
