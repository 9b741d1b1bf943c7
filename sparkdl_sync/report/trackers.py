"""Copies a run's events to TensorBoard or MLflow. Copying again brings the copy up to date."""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.runs.events import StoredEvent, read_events
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.receipts import Receipt

_TAG = "sparkdl-sync.run"
# TensorBoard reads every file that has this in its name.
_LOG = "tfevents"
# What MLflow allows in no name on some system or other.
_NOT_IN_NAMES = re.compile(r"[^\w.\- /]")


def require(package: str) -> None:
    """Refuse if a tracker's package is not installed."""
    if importlib.util.find_spec(package) is None:
        raise UsageError(f"This needs {package}. Run: pip install {package}")


def log_folders(runs: Sequence[RunFolder], logs: Location) -> list[tuple[RunFolder, Location]]:
    """Pair each run with its own folder for TensorBoard's logs, and refuse one that cannot be written."""
    if not logs.is_local:
        raise UsageError(f"--tensorboard takes a local folder, and {logs} is remote. Copy the logs there afterwards.")
    pairs: list[tuple[RunFolder, Location]] = []
    for run in runs:
        names = itertools.chain([run.root.name], (f"{run.root.name}-{number}" for number in itertools.count(2)))
        taken = {place.name for _, place in pairs}
        place = next(logs / name for name in names if name not in taken and _has_no_other_logs(logs / name, run))
        place.require_writable()
        pairs.append((run, place))
    return pairs


class TensorBoardCopy:
    """A run's logs in a local folder, in place of its earlier ones. Other files there stay."""

    def __init__(self, folder: RunFolder, logs: Location) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._logs = logs
        self._suffix = _log_suffix(folder)
        for name in _log_names(logs):
            if name.endswith(self._suffix):
                (logs / name).remove()
        self._writer = SummaryWriter(str(logs), filename_suffix=self._suffix)
        self._last: dict[str, int] = {}

    def add(self, events: Iterable[StoredEvent]) -> None:
        for name, value, step, when in _scalars(events, self._last):
            self._writer.add_scalar(name, value, step, when)
        self._writer.flush()

    def end(self, status: Mapping[str, Any]) -> None:
        self._writer.close()
        Receipt(self._logs, _LOG).record(lambda path: path.endswith(self._suffix))


def copy_whole(folder: RunFolder, copy: TensorBoardCopy | MlflowCopy) -> None:
    """Give a tracker all that a run has recorded."""
    copy.add(read_events(folder.events_file))
    copy.end(folder.status())


def _has_no_other_logs(logs: Location, run: RunFolder) -> bool:
    """Tell whether every log in a folder is this run's, and as we wrote it."""
    receipt = Receipt(logs, _LOG)
    own = {entry.path for entry in receipt.read() if entry.path.endswith(_log_suffix(run))}
    return own.issuperset(_log_names(logs)) and not (own and receipt.changed())


def _log_names(logs: Location) -> list[str]:
    return [entry.name for entry in logs.list() if _LOG in entry.name] if logs.is_dir() else []


def _log_suffix(run: RunFolder) -> str:
    return f".{hashlib.sha256(ascii(_identity(run)).encode()).hexdigest()[:16]}.sparkdl-sync"


def _identity(run: RunFolder) -> str:
    """Tell a run from any other, even from one that was trained in the same folder before."""
    return f"{run.root} {next(read_events(run.events_file), {}).get('time')}"


def mlflow_client(uri: str | None) -> Any:
    """Connect to a tracking store, or say what that lacks."""
    from mlflow import MlflowClient
    from mlflow.exceptions import MlflowException

    try:
        return MlflowClient(uri)
    except (MlflowException, ImportError) as error:
        advice = "Give a server's http:// address, or a database such as sqlite:///mlflow.db."
        raise UsageError(f"MLflow cannot use its address. {advice} MLflow says: {error}") from None


class MlflowCopy:
    """A run's copy in MLflow. Only steps after those that are there are added."""

    def __init__(self, folder: RunFolder, client: Any) -> None:
        from mlflow.entities import Param

        title = os.getenv("MLFLOW_EXPERIMENT_NAME") or "sparkdl-sync"
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        identity = _identity(folder)
        # A filter has no way to quote a path, so it asks only for the time at the end.
        alike = client.search_runs([experiment], f"tags.`{_TAG}` LIKE '% {identity.rpartition(' ')[2]}'")
        run = next((run for run in alike if run.data.tags[_TAG] == identity), None)
        run = run or client.create_run(experiment, tags={_TAG: identity}, run_name=folder.root.name)
        self._client = client
        self._key = key = run.info.run_id
        if not run.data.params:
            client.log_batch(key, params=[Param(k, str(v)) for k, v in folder.config().result_settings().items()])
        if run.info.status != "RUNNING":
            client.update_run(key, "RUNNING")
        self._last = {
            name: max(each.step for each in client.get_metric_history(key, name)) for name in run.data.metrics
        }

    def add(self, events: Iterable[StoredEvent]) -> None:
        from mlflow.entities import Metric

        scalars = _scalars(events, self._last, _for_mlflow)
        metrics = (Metric(name, value, int(when * 1000), step) for name, value, step, when in scalars)
        while some := list(itertools.islice(metrics, 1000)):
            self._client.log_batch(self._key, metrics=some)

    def end(self, status: Mapping[str, Any]) -> None:
        """MLflow shows a metric's last value, and the exported weights may be earlier ones."""
        for name, value in status["metrics"].items() if status["model_step"] is not None else ():
            if status["step"] > self._last.get(exported := _for_mlflow(f"exported_{name}"), 0):
                self._client.log_metric(self._key, exported, value, step=status["step"])
        if ending := {"succeeded": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}.get(status["state"]):
            self._client.set_terminated(self._key, ending)


def _for_mlflow(name: str) -> str:
    """Spell a metric's name as MLflow allows. A code stands for each other sign, so that two names stay two."""
    return _NOT_IN_NAMES.sub(lambda sign: "_at_" if sign[0] == "@" else f"_{ord(sign[0]):x}_", name)


def _scalars(
    events: Iterable[StoredEvent], last: dict[str, int], spelt: Callable[[str], str] = str
) -> Iterator[tuple[str, float, int, float]]:
    """Yield the name, value, step and time of every number after the `last` step of its name, and move that on."""
    for event in events:
        if event["kind"] == "step":
            values = {name: value for name, value in event.items() if name not in ("time", "kind", "step", "epoch")}
        elif event["kind"] == "validation":
            values = {name: value for name, value in event["metrics"].items() if name.startswith("val_")}
        else:
            continue
        for name, value in values.items():
            if event["step"] > last.get(spelt(name), 0):
                last[spelt(name)] = event["step"]
                yield spelt(name), value, event["step"], event["time"]
