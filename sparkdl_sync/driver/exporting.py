"""Writes a run's model in a portable format. It is made and checked in a temporary folder, and then put in place."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.console import count, say
from sparkdl_sync.dataset.manifest import require_files
from sparkdl_sync.dataset.opening import open_dataset
from sparkdl_sync.driver import work_folder
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.formats import model_card
from sparkdl_sync.formats.encoding_files import ADAPTER
from sparkdl_sync.formats.migrations import runs
from sparkdl_sync.formats.model_card import ModelCard, say_carried
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import Output, put_in_place, require_replaceable

FORMAT_VERSION = 1
_FACTS = "sparkdl-sync.json"
_EXPORT = Output("an export", kind="export", marker=_FACTS)


class _Format(NamedTuple):
    module: str  # in serving/portable
    libraries: Sequence[str]
    extra: str
    has_vocabularies: Callable[[ModelCard], Schema | None]  # gives the features whose vocabularies it has


_FORMATS = {
    "onnx": _Format("onnx_file", ("onnx", "onnxruntime", "onnxscript"), "onnx", lambda card: card.inputs),
    "transformers": _Format("transformers_folder", ("transformers",), "text", lambda _: None),
    "adapter": _Format("chat_folder", ("transformers", "peft"), "text", lambda _: None),
    "mlflow": _Format("mlflow_model", ("mlflow",), "mlflow", lambda card: card.schema),
}


def export(
    run: RunFolder, out: Location, format: str | None, *, overwrite: bool, objects: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Write the model, and give the facts of its check. `objects` stand in for a user's stored model and transform."""
    name = _chosen_format(out, format)
    run.require_started()
    write = _writer(name, model_card.read_card(run.model))
    require_free = functools.partial(
        require_replaceable,
        out,
        _EXPORT,
        inputs=[run.root],
        overwrite=overwrite,
    )
    place = require_free()
    work_folder.require_usable(place)
    from sparkdl_sync.engine.randomness import kept_randomness
    from sparkdl_sync.serving.export import read_exported
    from sparkdl_sync.serving.portable.checking import ROWS

    exported = read_exported(run.model, objects)
    inputs = exported.card.inputs
    real = _validation_cells(run, inputs)
    real_rows = len(real[inputs.sources[0]]) if real else 0
    facts: dict[str, Any] = {
        "format": name,
        "vocabularies": exported.card.carried_columns(_FORMATS[name].has_vocabularies(exported.card)),
    }
    with tempfile.TemporaryDirectory() as temporary, kept_randomness():
        local = Path(temporary, "export")
        difference, remarks = write(exported, real or inputs.made_up(ROWS), local)
        with work_folder.beside(place) as work:
            made = work / work_folder.MADE
            digests = _copy(local, facts, made)
            put_in_place(made, require_free(), _EXPORT, digests)
    checked = (
        count(real_rows, "validation row") if real_rows else "made-up rows, because the run's data is gone or private"
    )
    say(f"Wrote {out}. It differs from the run by at most {difference:.1g} on {checked}.")
    for remark in remarks:
        say(remark)
    say_carried(out, facts["vocabularies"])
    return {"out": str(out), **facts, "checked_rows": real_rows, "difference": difference}


def _writer(name: str, card: ModelCard) -> Callable[..., Any]:
    if name == "adapter" and ADAPTER not in card.files:
        raise UsageError("Only a run of finetune-chat with lora.rank has an adapter. Export as transformers.")
    if card.schema.is_chat and name not in ("transformers", "adapter"):
        raise UsageError(f"A model of finetune-chat cannot be exported as {name}. Export as transformers.")
    module = _FORMATS["adapter" if card.schema.is_chat else name].module
    write: Callable[..., Any] = importlib.import_module(f"sparkdl_sync.serving.portable.{module}").write
    return functools.partial(write, as_adapter=name == "adapter") if card.schema.is_chat else write


def _chosen_format(out: Location, given: str | None) -> str:
    name = given or ("onnx" if out.name.lower().endswith(".onnx") else None)
    if name not in _FORMATS:
        fault = (
            f"There is no format '{name}'.{did_you_mean(name, _FORMATS)}" if name else f"{out} does not end in .onnx."
        )
        raise UsageError(f"{fault} Give the format as one of: {', '.join(_FORMATS)}.")
    for library in _FORMATS[name].libraries:
        if importlib.util.find_spec(library) is None:
            raise UsageError(
                f"This format needs {library}. Install it: pip install 'sparkdl-sync[{_FORMATS[name].extra}]'"
            )
    return name


def _validation_cells(run: RunFolder, inputs: Schema) -> Cells:
    """Give a few of the rows that the run validated on, or none if its dataset is gone, changed or private."""
    from sparkdl_sync.serving.portable.checking import validation_cells

    record = runs.read(run.root)
    recorded = locate(record["dataset"])
    own_copy = run.data / recorded.name  # The run may have been moved.
    try:
        dataset, manifest = open_dataset(own_copy if own_copy.exists() else recorded, run.config().data, run)
        require_files(dataset, manifest)
    except (UsageError, PermissionError):
        return {}
    return validation_cells(dataset, manifest, inputs) if runs.was_trained_on(record, manifest) else {}


def _copy(local: Path, facts: dict[str, Any], made: Location) -> dict[str, str]:
    """Copy an export to the store that it will stay on, and give its files' digests."""
    if local.is_file():
        made.write(locate(local).chunks())
        return {"": locate(local).sha256()}
    files = [path for path in sorted(local.rglob("*")) if path.is_file() and "__pycache__" not in path.parts]
    sources = {path.relative_to(local).as_posix(): locate(path) for path in files}
    for name, source in sources.items():
        (made / name).write(source.chunks())
    (made / _FACTS).write_json({"format_version": FORMAT_VERSION, **facts, "files": list(sources)})
    return {name: source.sha256() for name, source in sources.items()}
