"""Measures a run's exported model on a dataset."""

from __future__ import annotations

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cluster.launch.gang import run_gang
from sparkdl_sync.cluster.launch.launcher import Request
from sparkdl_sync.config.resolve import validate
from sparkdl_sync.config.schema import flatten
from sparkdl_sync.console import Progress, say
from sparkdl_sync.data.dataset.manifest import require_files
from sparkdl_sync.data.dataset.opening import open_dataset
from sparkdl_sync.driver.gangs import GangSource, check_request
from sparkdl_sync.errors import UsageError
from sparkdl_sync.report.terminal import show_output
from sparkdl_sync.runs import model_card
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.messages import Evaluating, Message
from sparkdl_sync.schedule import memory
from sparkdl_sync.storage import Location
from sparkdl_sync.worker.jobs import EvaluationJob


def plan_evaluation(
    run: Location, dataset: Location, split: str, workers: int | None, device: str
) -> tuple[EvaluationJob, Request]:
    """All that can be known without Spark."""
    folder = RunFolder(run)
    folder.require_started()
    card = model_card.read_card(folder.model)
    (dataset, manifest) = open_dataset(dataset, folder.config().data)
    classes = card["classes"]
    if "table" in card["preprocessing"]:
        raise UsageError(
            "evaluate is for images. For rows of numbers, give run.transform(frame) to a Spark ML evaluator."
        )
    # Where the model was trained says nothing about where it is evaluated.
    config = validate(flatten(folder.config().model_dump()) | {"backend": "auto", "device": device})
    check_request(workers, config.backend)
    require_files(dataset, manifest)
    if split not in manifest.splits:
        raise UsageError(f"{dataset} has no split '{split}'. It has: {', '.join(manifest.splits)}.")
    rows = manifest.splits[split]
    index = {name: i for i, name in enumerate(classes)}
    unknown = [name for name, n in zip(manifest.classes, rows.class_rows, strict=True) if n and name not in index]
    if unknown:
        raise UsageError(
            f"{dataset} has classes that the model was not trained on: {', '.join(unknown[:5])}. "
            "Evaluate on a dataset with the model's classes."
        )
    label_map = [index.get(name, 0) for name in manifest.classes]
    if card["library"] == "custom":
        from sparkdl_sync.tasks.export import read_exported

        exported = read_exported(folder.model)
        if card.get("own_loss"):
            say("A run does not store your loss or metrics, so the loss below is the default one.")
    else:
        exported = model_card.Exported(card, (folder.model / model_card.WEIGHTS).read())
    job = EvaluationJob(config, dataset, manifest, split, exported, label_map)
    most = ceil_div(rows.rows, config.micro_batch)

    def memory_mb(cores: int, cuda: bool) -> int:
        return memory.base_mb(cuda=cuda) + memory.loader_mb(config, cores, cuda=cuda)

    return job, Request(workers, most, device, memory_mb)


def evaluate(
    run: Location, dataset: Location, split: str, workers: int | None, gangs: GangSource, device: str = "auto"
) -> dict[str, float]:
    job, request = plan_evaluation(run, dataset, split, workers, device)
    with gangs(request) as launcher, Progress("Evaluating", job.manifest.splits[split].rows, "images") as progress:

        def on_message(message: Message) -> None:
            show_output(message)
            if isinstance(message, Evaluating):
                progress.update(message.done)

        return dict(run_gang(launcher, job, on_message, paths=[job.dataset])[0])
