"""Copies a run's events to TensorBoard or MLflow. Copying again brings the copy up to date."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterator, Sequence
from itertools import islice

from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.events import read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.replacing import remove_own

_SUFFIX = ".sparkdl-sync"
_TAG = "sparkdl-sync.run"
_OWN_LOG = re.compile(rf"events\.out\.tfevents\.\d+\.[^/]+{re.escape(_SUFFIX)}")


def require(package: str) -> None:
    """Refuse if a tracker's package is not installed."""
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"This needs {package}. Run: pip install {package}")


def log_folders(runs: Sequence[RunFolder], logs: Location) -> list[tuple[RunFolder, Location]]:
    """Pair each run with its own folder for TensorBoard's logs, and refuse one that cannot be written."""
    if not logs.is_local:
        raise UsageError(f"--tensorboard takes a local folder, and {logs} is remote. Copy the logs there afterwards.")
    names = [run.root.name for run in runs]
    pairs = []
    for number, run in enumerate(runs, 1):
        name = run.root.name
        place = logs / (name if names.count(name) == 1 else f"{name}-{number}")
        place.require_writable()
        pairs.append((run, place))
    return pairs


def to_tensorboard(folder: RunFolder, logs: Location) -> None:
    """Write a run's events in place of our earlier logs. Other files in the folder stay."""
    from torch.utils.tensorboard import SummaryWriter

    remove_own(logs, _OWN_LOG.fullmatch)
    with SummaryWriter(str(logs), filename_suffix=_SUFFIX) as writer:
        for name, value, step, when in _scalars(folder):
            writer.add_scalar(name, value, step, when)


def to_mlflow(folder: RunFolder, uri: str) -> None:
    """Copy a run into the experiment sparkdl-sync. Only steps after those that are there are added."""
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    client = MlflowClient(uri)
    known = client.get_experiment_by_name("sparkdl-sync")
    experiment = known.experiment_id if known else client.create_experiment("sparkdl-sync")
    identity = f"{folder.root} {next(read_events(folder.events_file), {}).get('time')}"
    run = next((run for run in client.search_runs([experiment]) if run.data.tags.get(_TAG) == identity), None)
    if run is None:
        run = client.create_run(experiment, tags={_TAG: identity}, run_name=folder.root.name)
        client.log_batch(
            run.info.run_id, params=[Param(k, str(v)) for k, v in folder.config().result_settings().items()]
        )
    key = run.info.run_id
    last = {name: max(metric.step for metric in client.get_metric_history(key, name)) for name in run.data.metrics}
    metrics = (
        Metric(name, value, int(when * 1000), step)
        for name, value, step, when in _scalars(folder)
        if step > last.get(name, 0)
    )
    while some := list(islice(metrics, 1000)):
        client.log_batch(key, metrics=some)
    if ending := {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}.get(folder.status()["state"]):
        client.set_terminated(key, ending)


def _scalars(folder: RunFolder) -> Iterator[tuple[str, float, int, float]]:
    """Yield the name, value, step and time of every number that is copied."""
    for event in read_events(folder.events_file):
        if event["kind"] == "step":
            values = {name: value for name, value in event.items() if name not in ("time", "kind", "step", "epoch")}
        elif event["kind"] == "validation":
            values = {name: value for name, value in event["metrics"].items() if name.startswith("val_")}
        else:
            continue
        for name, value in values.items():
            yield name, value, event["step"], event["time"]
