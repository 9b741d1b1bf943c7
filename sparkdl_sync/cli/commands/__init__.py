"""One module for each command.

Its `add_options` declares the arguments. Its `execute` does the work, prints the result, and may return an exit code.

`submit` takes a command that also has `needs` and `PATHS`. `needs` makes the checks that the driver will make, so that
a mistake costs no wait in a queue. `PATHS` are the arguments to make absolute, since the driver may be on another host.

A module imports what is slow to load inside its functions, so that its help comes at once, and a mistake is reported
before torch or pyspark is loaded.
"""

import importlib
from types import ModuleType

# The help lists them in this order.
SUMMARIES = {
    "demo": "train on a small built-in sample of real images",
    "prepare": "turn images or a table into a Parquet dataset, or update one",
    "inspect": "describe a dataset",
    "train": "train a model, or resume an unfinished run",
    "run": "run a script that was written for torchrun or horovodrun",
    "status": "show how a run is doing",
    "runs": "list the runs below a folder",
    "clean": "free the checkpoints and data that nothing needs",
    "stop": "make a run checkpoint and stop",
    "evaluate": "measure a run's model on a dataset",
    "predict": "score or embed images or rows",
    "export": "write a run's model for ONNX, transformers or MLflow",
    "report": "write a page about a run, or comparing several",
    "sweep": "train a grid of settings, or search for the best",
    "plan": "forecast time and cost by workers",
    "doctor": "check that a gang can train here",
    "submit": "run a command or a script on YARN",
    "pack": "pack this Python environment for a cluster",
    "install-horovod": "build Horovod for the installed torch",
}


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command.replace('-', '_')}")


def submittable() -> list[str]:
    return [command for command in SUMMARIES if hasattr(module_of(command), "needs")]
