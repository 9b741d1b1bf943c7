"""The command `export`."""

import json
from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    add = parser.add_argument
    add("run", metavar="RUN")
    add("out", metavar="OUT", help="a file for ONNX, and a folder for the others")
    add("--format", choices=["onnx", "transformers", "adapter", "mlflow"], help="needed unless OUT ends in .onnx")
    add("--overwrite", action="store_true", help="replace an earlier export once the new one has passed its check")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.exporting import export

    run = RunFolder(locate(arguments.run))
    facts = export(run, locate(arguments.out), arguments.format, overwrite=arguments.overwrite)
    if arguments.json:
        print(json.dumps(facts))
