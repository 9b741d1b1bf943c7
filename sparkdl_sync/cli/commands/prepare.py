"""The command `prepare`."""

import json
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs
from sparkdl_sync.storage import locate

if TYPE_CHECKING:
    from sparkdl_sync.driver.any_preparation import Preparation

PATHS = ("source", "dataset", "image_root", "val_data")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a folder, an archive, a list of labels, a pattern of shards, or a table")
    add("dataset", metavar="DATASET", help="where to write the dataset")
    add("settings", nargs="*", default=[], metavar="key=value", help="how a table is read, such as split.time=week")
    add("--update", action="store_true", help="bring the dataset up to the source, writing only what is new")
    add("--label", metavar="NAME", help="what a table's rows are to predict")
    add("--features", metavar="NAMES", help="for your own model or loop: a table's columns, comma-separated")
    add("--recipe", metavar="RECIPE", help="what a table is prepared for (default: tabular, unless --features)")
    add("--val-data", metavar="TABLE", help="a table's rows to validate on")
    add("--seed", type=int, default=0, help="decides the rows' order and what is held out (default: 0)")
    add("--val-fraction", type=float, default=0.1, metavar="F", help="held out if no split validates (default: 0.1)")
    add("--max-skipped", type=float, metavar="F", help="the fraction that may be unreadable (default: about 0.02)")
    add("--overwrite", action="store_true", help="replace an existing dataset once the new one is complete")
    add("--max-side", type=int, metavar="PIXELS", help="scale larger images down, for faster epochs")
    add("--exif", choices=["apply", "ignore"], help="EXIF orientation (default: apply, except to ImageNet)")
    add("--layout", metavar="NAME", help="folders, list, imagenet, tiny-imagenet, parquet, webdataset, cifar or idx")
    options.add_columns(parser)
    add("--image-root", metavar="FOLDER", help="where a list's relative paths start")
    add("--writer", choices=["pyarrow", "petastorm"], default="pyarrow", help="petastorm needs that extra")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.dataset.opening import open_dataset
    from sparkdl_sync.driver.inspection import describe

    _preparation(arguments).run(arguments.master)
    if arguments.json:
        print(json.dumps(describe(*open_dataset(locate(arguments.dataset)))))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    _preparation(arguments).check()
    return Needs(can_use_gpus=False)


def _preparation(arguments: Namespace) -> "Preparation":
    from sparkdl_sync.config.resolve import parse_pairs
    from sparkdl_sync.dataset.writing.preparation import Options
    from sparkdl_sync.driver.any_preparation import Preparation
    from sparkdl_sync.driver.table_copies import GivenData
    from sparkdl_sync.sources.layouts.labels import Hints

    features = arguments.features and [name.strip() for name in arguments.features.split(",")]
    upright = None if arguments.exif is None else arguments.exif == "apply"
    return Preparation(
        GivenData(arguments.source, arguments.val_data, features, arguments.label),
        locate(arguments.dataset),
        Options(arguments.seed, arguments.val_fraction, arguments.max_skipped, arguments.max_side, upright),
        Hints(arguments.layout, arguments.image_column, arguments.label_column, arguments.image_root),
        arguments.recipe,
        parse_pairs(arguments.settings),
        arguments.writer,
        arguments.overwrite,
        arguments.update,
    )
