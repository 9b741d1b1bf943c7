"""The command `report`."""

from argparse import ArgumentParser, Namespace

from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import print_result
from sparkdl_sync.report import page, trackers
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN")
    add("--out", metavar="FILE", help="default: report.html in the run, or for several runs in this folder")
    add("--tensorboard", metavar="FOLDER", help="also write logs for TensorBoard")
    add("--mlflow", metavar="URI", help="also copy the runs to this MLflow tracking store")


def execute(arguments: Namespace) -> None:
    folders = [RunFolder(locate(run)) for run in arguments.runs]
    for folder in folders:
        folder.require_started()
    for package in ("tensorboard", "mlflow"):
        if getattr(arguments, package):
            trackers.require(package)
    logs = trackers.log_folders(folders, locate(arguments.tensorboard)) if arguments.tensorboard else []
    mlflow = trackers.mlflow_client(arguments.mlflow) if arguments.mlflow else None

    if arguments.out:
        given = locate(arguments.out)
        out = given / page.FILE_NAME if given.is_dir() else given
    elif len(folders) == 1:
        out = folders[0].root / page.FILE_NAME
    else:
        out = locate(page.FILE_NAME)
    page.write(folders, out)
    for folder, place in logs:
        trackers.copy_whole(folder, trackers.TensorBoardCopy(folder, place))
    if mlflow:
        for folder in folders:
            trackers.copy_whole(folder, trackers.MlflowCopy(folder, mlflow))
    print_result(arguments, {"report": str(out)}, str(out))
