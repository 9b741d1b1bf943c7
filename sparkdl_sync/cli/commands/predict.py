"""The command `predict`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from sparkdl_sync.driver.prediction import UntrainedModel

PATHS = ("source", "out")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("run", metavar="RUN", help="a run, or with --pretrained a model's name")
    add("source", metavar="SOURCE", help="an image, a folder or an archive of them, or a table")
    add("out", metavar="OUT", help="Parquet, or CSV if it ends in .csv")
    add("--output", choices=["prediction", "embedding"], help="what to give for each row (default: prediction)")
    add("--layer", metavar="NAME", help="the module whose output is the embedding (default: the last layer's input)")
    add("--max-new-tokens", type=int, metavar="N", help="the longest response of a language model (default: 256)")
    add("--pretrained", action="store_true", help="give the embeddings of a timm or a Hugging Face model, untrained")
    add("--column", metavar="NAME", help="with --pretrained, the column of images or texts, where that is not clear")
    add("--overwrite", action="store_true", help="replace earlier predictions once the new ones are complete")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.driver.prediction import predict

    output = arguments.output or "prediction"
    facts = predict(
        *_places(arguments),
        arguments.master,
        overwrite=arguments.overwrite,
        output=output,
        layer=arguments.layer,
        max_new_tokens=arguments.max_new_tokens,
    )
    if arguments.json:
        print(json.dumps(facts))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.driver.prediction import check_prediction

    check_prediction(*_places(arguments), overwrite=arguments.overwrite)
    if not arguments.pretrained:
        arguments.run = str(locate(arguments.run))  # The driver may run on another host.
    return Needs()


def _places(arguments: Namespace) -> tuple[Location | UntrainedModel, Location | str, Location]:
    from sparkdl_sync.driver.given_tables import locate_table
    from sparkdl_sync.driver.prediction import UntrainedModel

    if arguments.pretrained and (arguments.output == "prediction" or arguments.layer):
        raise UsageError("--pretrained gives only the model's own embedding. To predict, train it first.")
    if arguments.column and not arguments.pretrained:
        raise UsageError("--column is for --pretrained. A run reads the columns that it was trained on.")
    model = UntrainedModel(arguments.run, arguments.column) if arguments.pretrained else locate(arguments.run)
    return model, locate_table(arguments.source), locate(arguments.out)
