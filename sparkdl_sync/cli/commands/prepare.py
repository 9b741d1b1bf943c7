"""The command `prepare`."""

import json
from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.needs import Needs
from sparkdl_sync.storage import locate

PATHS = ("source", "dataset", "image_root")


def add_options(parser: ArgumentParser) -> None:
    options.add_master(parser)
    options.add_json(parser)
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
    options.add_columns(parser)
    add("--image-root", metavar="FOLDER", help="where a list's relative paths start")
    add("--writer", choices=["pyarrow", "petastorm"], default="pyarrow", help="petastorm needs that extra")


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.api.datasets import prepare
    from sparkdl_sync.dataset.opening import open_dataset
    from sparkdl_sync.driver.inspection import describe

    dataset = prepare(
        arguments.source,
        arguments.dataset,
        seed=arguments.seed,
        val_fraction=arguments.val_fraction,
        max_skipped=arguments.max_skipped,
        max_side=arguments.max_side,
        exif_orientation=None if arguments.exif is None else arguments.exif == "apply",
        layout=arguments.layout,
        image_column=arguments.image_column,
        label_column=arguments.label_column,
        image_root=arguments.image_root,
        writer=arguments.writer,
        overwrite=arguments.overwrite,
        master=arguments.master,
    )
    if arguments.json:
        print(json.dumps(describe(*open_dataset(locate(dataset)))))


def needs(arguments: Namespace, dry_run: bool) -> Needs:
    from sparkdl_sync.dataset.writing.preparation import Options
    from sparkdl_sync.driver.preparation import check_prepare
    from sparkdl_sync.sources.layouts.labels import Hints

    check_prepare(
        locate(arguments.source),
        locate(arguments.dataset),
        Options(arguments.seed, arguments.val_fraction, arguments.max_skipped, arguments.max_side),
        Hints(arguments.layout, image_root=arguments.image_root),
        arguments.writer,
        overwrite=arguments.overwrite,
    )
    return Needs(can_use_gpus=False)
