"""The commands and their options."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from typing import NoReturn

from sparkdl_sync import __version__
from sparkdl_sync.cli import commands, data_commands, study_commands
from sparkdl_sync.cli.option_types import at_least
from sparkdl_sync.errors import UsageError, did_you_mean


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if match := re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message):
            message += "." + did_you_mean(match[1], re.findall(r"[\w-]+", match[2]))
        raise UsageError(f"{message}\n{self.format_usage().strip()}")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, by_name = _build()
    if not argv or argv[0] not in by_name:
        return parser.parse_args(argv or ["--help"])
    command = by_name[argv[0]]
    if argv[0] == "submit":
        return command.parse_args(argv[1:])
    known = command._option_string_actions
    for word in argv[1:]:
        option = word.partition("=")[0]
        if option.startswith("--") and option != "--" and option not in known:
            raise UsageError(f"{argv[0]} has no option {option}.{_hint(argv[0], option, list(known))}")
    # Settings may stand before, between or after the options.
    return command.parse_intermixed_args(argv[1:])


def _hint(command: str, option: str, known: list[str]) -> str:
    setting = option.removeprefix("--").replace("-", "_")
    if command == "train" and (
        did_you_mean(setting, ["epochs", "batch_size", "seed"]) or not did_you_mean(option, known)
    ):
        return f" Settings are written as key=value, such as {setting}=VALUE."
    return did_you_mean(option, known) or f" See: sparkdl-sync {command} --help"


def _build() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="sparkdl-sync", description="Synchronous distributed deep learning on Spark.")
    parser.add_argument("--version", action="version", version=f"sparkdl-sync {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str,
        handler: Callable[[argparse.Namespace], int | None],
        text: str,
        *,
        spark: bool = False,
        json: bool = True,
    ) -> _Parser:
        sub = subparsers.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.", allow_abbrev=False)
        sub.set_defaults(handler=handler, actions=sub._actions)
        if spark:
            sub.add_argument("--master", metavar="URL", help="a Spark master (default: spark-submit's, or embedded)")
        if json:
            sub.add_argument("--json", action="store_true", help="print the result as one JSON object")
        return sub

    demo = command("demo", commands.demo, "train on a small built-in sample of real images", spark=True)
    demo.add_argument("--out", default="sparkdl-demo", metavar="FOLDER", help="for the results (default: %(default)s)")
    _prepare_options(command("prepare", data_commands.prepare, "turn images into a Parquet dataset", spark=True))
    _inspect_options(command("inspect", data_commands.inspect, "describe a dataset"))
    _train_options(command("train", commands.train, "train a model, or resume an unfinished run", spark=True))
    command("status", commands.status, "show how a run is doing").add_argument("run", metavar="RUN")
    command("stop", commands.stop, "make a run checkpoint and stop").add_argument("run", metavar="RUN")
    _evaluate_options(command("evaluate", commands.evaluate, "measure a run's model on a dataset", spark=True))
    _predict_options(command("predict", commands.predict, "score images or rows with a run's model", spark=True))
    _report_options(command("report", commands.report, "write a page about a run, or comparing several"))
    study_commands.sweep_options(command("sweep", study_commands.sweep, "train a grid of settings", spark=True))
    study_commands.plan_options(command("plan", study_commands.plan, "forecast time and cost by workers", spark=True))
    _doctor_options(command("doctor", commands.doctor, "check that a gang can train here", spark=True))
    _submit_options(command("submit", _submit, "run a command or a script on YARN", json=False))
    _pack_options(command("pack", commands.pack, "pack this Python environment for a cluster"))
    horovod = command("install-horovod", commands.install_horovod, "build Horovod for the installed torch", json=False)
    horovod.add_argument("--force", action="store_true", help="build again, even if a build is cached")
    horovod.add_argument("--nccl", action="store_true", help="build for GPUs, fetching a CUDA compiler if need be")
    return parser, subparsers.choices


def _submit(options: argparse.Namespace) -> int:
    from sparkdl_sync.cli.submit import submit

    return submit(options, parse)


def _predict_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("source", metavar="SOURCE", help="an image, a folder or an archive of them, or Parquet")
    add("out", metavar="OUT", help="Parquet, or CSV if it ends in .csv")
    add("--overwrite", action="store_true", help="replace earlier predictions once the new ones are complete")


def _report_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN")
    add("--out", metavar="FILE", help="default: report.html in the run, or for several runs in this folder")
    add("--tensorboard", metavar="FOLDER", help="also write logs for TensorBoard")
    add("--mlflow", metavar="URI", help="also copy the runs to this MLflow tracking store")


def _doctor_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("--workers", type=int, metavar="N", help="barrier tasks (default: as many as fit)")
    add("--data", metavar="PATH", help="a source or dataset that every executor must see")
    add("--run", metavar="RUN", help="a run folder, in a place that every executor must see")
    add("--backend", choices=["auto", "horovod", "torch"], default="auto")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")


def _submit_options(parser: _Parser) -> None:
    add = parser.add_argument
    add(
        "--deploy-mode", choices=["client", "cluster"], default="client", help="where the driver runs (default: client)"
    )
    add("--queue", metavar="Q", help="the YARN queue")
    add("--profile", metavar="NAME", help="gpu, gpu-node-8, cpu, prepare, or a file of Spark settings")
    add("--workers", type=at_least(1), metavar="N", help="if COMMAND does not say (default: 2, or 8 for prepare)")
    add("--workers-per-executor", type=at_least(1), metavar="N")
    add("--gpus-per-worker", type=at_least(0), metavar="N", help="0 trains on CPUs (default: 1)")
    add("--cores-per-worker", type=at_least(1), metavar="N")
    add("--memory-per-worker", metavar="SIZE", help="such as 8g (default: the profile's, or more if the job needs it)")
    add("--archive", metavar="URI", help="a packed environment (default: this one, packed and cached)")
    add("--py-files", action="append", default=[], metavar="FILES", help="your .py or .zip files, comma-separated")
    add("--files", action="append", default=[], metavar="FILES", help="files for each container's working folder")
    add("--conf", action="append", default=[], metavar="KEY=VALUE", help="a Spark setting, which overrides all others")
    add("--name", help="the application's name")
    add("--wait", type=at_least(1), metavar="SECONDS", help="how long to wait for YARN's containers (default: 600)")
    add("--dry-run", action="store_true", help="print the spark-submit command, and do nothing")
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as train, or FILE.py")


def _pack_options(parser: _Parser) -> None:
    add = parser.add_argument
    add(
        "out",
        nargs="?",
        metavar="OUT",
        help="a .tar or .tar.gz file, or a folder (default: the cache that submit uses)",
    )
    add("--cpu", action="store_true", help="leave out the NVIDIA libraries that only GPUs need")
    add("--exclude", action="append", default=[], metavar="PACKAGE", help="leave out a package")


def _prepare_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, an archive, a list of labels, or a pattern of shards")
    add("dataset", metavar="DATASET", help="where to write the dataset")
    add("--seed", type=int, default=0, help="decides the rows' order and what is held out (default: 0)")
    add("--val-fraction", type=float, default=0.1, metavar="F", help="held out if no split validates (default: 0.1)")
    add("--max-skipped", type=float, metavar="F", help="the fraction that may be unreadable (default: about 0.02)")
    add("--overwrite", action="store_true", help="replace an existing dataset once the new one is complete")
    add("--max-side", type=int, metavar="PIXELS", help="scale larger images down, for faster epochs")
    add("--exif", choices=["apply", "ignore"], help="EXIF orientation (default: apply, except to ImageNet)")
    add("--layout", metavar="NAME", help="folders, list, imagenet, tiny-imagenet, parquet, webdataset, cifar or idx")
    _column_options(parser)
    add("--image-root", metavar="FOLDER", help="where a list's relative paths start")
    add("--writer", choices=["pyarrow", "petastorm"], default="pyarrow", help="petastorm needs that extra")


def _column_options(parser: _Parser) -> None:
    parser.add_argument("--image-column", metavar="NAME", help="of a table or a list, where that is not clear")
    parser.add_argument("--label-column", metavar="NAME", help="likewise")


def _inspect_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("dataset", metavar="DATASET")
    add("--verify", action="store_true", help="read every file, and compare it with its checksum")
    add("--sheet", metavar="FILE.png", help="draw sample images with their labels")
    _column_options(parser)


def _train_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="finetune, imagenet-1h, imagenet-short, small-images, or a YAML file")
    add("settings", nargs="*", default=[], metavar="key=value", help="changes to the recipe, such as epochs=5")
    add("--data", required=True, metavar="DATASET", help="a dataset from prepare, or Parquet; for finetune, images too")
    add("--run", required=True, metavar="RUN", help="the folder for the status, checkpoints and model")
    add("--workers", type=int, metavar="N", help="barrier tasks (default: as many as fit)")
    add("--min-workers", type=int, metavar="N", help="the fewest to train on (default: all at first, 1 after a loss)")


def _evaluate_options(parser: _Parser) -> None:
    add = parser.add_argument
    add("run", metavar="RUN")
    add("--data", required=True, metavar="DATASET", help="a dataset from prepare")
    add("--split", default="val", help="the split to measure (default: val)")
    add("--workers", type=int, metavar="N", help="barrier tasks (default: as many as fit)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
