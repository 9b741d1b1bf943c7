"""Opens the table that a user gave, and makes a typed dataset of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sparkdl_sync.config.features import Source, Text
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.console import some
from sparkdl_sync.dataset import foreign
from sparkdl_sync.dataset.packing import packed
from sparkdl_sync.dataset.typed import TRANSFORMER, Feature, Label, Layout, Typed
from sparkdl_sync.driver.data_kinds import is_dataframe
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.sources import csv_table
from sparkdl_sync.sources.index.tree import Listing
from sparkdl_sync.sources.layouts import parquet
from sparkdl_sync.storage import Location, locate

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

    from sparkdl_sync.cluster.spark.executors import Executors

_HEAD_BYTES = 2**16


class Wanted(NamedTuple):
    """What to take from a table. A recipe chooses among the columns if `features` is empty."""

    layout: Layout
    features: Mapping[str, Source]
    label: str | None
    weight: str | None


def wanted_by_recipe(
    config: RunConfig,
    features: Sequence[str] | Mapping[str, Source] | None = None,
    label: str | None = None,
    weight: str | None = None,
) -> Wanted:
    """Say what `tabular` or `finetune-text` takes. The arguments of `fit` go before the `data` settings."""
    data = config.data
    given = features or data.features
    sources = dict(given) if isinstance(given, Mapping) else {name: name for name in given}
    layout: Layout = "table" if config.domain == "table" else "single"
    return Wanted(layout, sources, label or data.label_column or "label", weight or data.weight_column)


def is_csv(location: Location) -> bool:
    """Tell whether a path is a CSV file, or a folder of nothing else."""
    files = _csv_files(location)
    return bool(files) and all(csv_table.is_csv(file.name) for file in files)


def _csv_files(location: Location) -> list[Location]:
    if not location.is_dir():
        return [location] if location.exists() else []
    return [location / entry.name for entry in location.list() if not entry.name.startswith(("_", "."))]


def require_table(location: Location) -> Listing | None:
    """Refuse a path that holds no table. Give the listing of Parquet, and None for CSV."""
    if not location.exists():
        raise UsageError(f"There is no table at {location}.{location.suggestion()}")
    if is_csv(location):
        return None
    listing = foreign.list_on_driver(location)
    if not parquet.data_files(listing):
        raise UsageError(f"{location} is neither Parquet nor CSV. Give a table in one of those, or a DataFrame.")
    return listing


def open_table(data: Any, known_column: str, executors: Callable[[], Executors]) -> DataFrame:
    """Give a DataFrame of a DataFrame, of Parquet or of CSV. `known_column` marks the header of a CSV file."""
    if is_dataframe(data):
        return data
    location = locate(data)
    listing = require_table(location)
    if listing is not None:
        return executors().read_parquet(location, listing)
    info = location.info()
    if info and not info.is_dir and info.size <= csv_table.MAX_BYTES and not location.name.lower().endswith(".gz"):
        rows = csv_table.read_csv(location, known_column)  # A fault in it is found before Spark starts.
        return executors().from_arrow(rows)
    return executors().read_csv(location, _delimiter(_csv_files(location)[0], known_column))


def with_image_paths(frame: DataFrame, data: Any, images: Sequence[str]) -> DataFrame:
    """Let the relative paths in a CSV file's columns of images start beside that file."""
    if not images or is_dataframe(data) or not is_csv(locate(data)):
        return frame
    from sparkdl_sync.cluster.spark.typed import columns

    for name in images:
        frame = columns.with_paths_from(frame, name, str(locate(data).parent))
    return frame


def _delimiter(file: Location, known_column: str) -> str:
    if file.name.lower().endswith(".gz"):
        return "\t" if file.name.lower().endswith(".tsv.gz") else ","
    with file.open() as stream:
        return csv_table.find_header(stream.read(_HEAD_BYTES).decode(errors="replace"), known_column)[0]


def write_typed(
    config: RunConfig, wanted: Wanted, frame: DataFrame, val_frame: DataFrame | None, folder: Location
) -> Location:
    """Write a dataset in `folder`, which also keeps what is fetched for it, and give the dataset's place."""
    from sparkdl_sync.cluster.spark.typed import columns, describing, recipes, writing

    frames = [frame] if val_frame is None else [frame, val_frame]
    label = _described_label(config, frames, wanted.label) if wanted.label else None
    weight = wanted.weight and columns.find(frame, wanted.weight)
    others = [name for name in frame.columns if name not in (label and label.column, weight)]

    sources = wanted.features
    if config.domain == "text":
        sources = {"text": Text(recipes.text_column(frame, sources, others), config.model, config.text.max_tokens)}
    if config.domain == "table" and label:
        features = recipes.table_features(frames, sources, others, config.data.categories, label)
    else:
        features = describing.describe_features(frames, sources)
    _check(wanted.layout, features, label.column if label else None)
    features = [
        each.model_copy(update={"given_type": columns.type_of(frame, each.column).simpleString()}) for each in features
    ]
    features, files = _with_tokenizers(features, sources, folder)
    if config.domain == "text":
        from sparkdl_sync.recipes.text import pretrained

        files[TRANSFORMER] = pretrained.architecture(config.model, folder)
    typed = Typed(layout=wanted.layout, features=tuple(packed(features, wanted.layout)), label=label, weight=weight)
    return writing.write_for_training(
        frame, val_frame, typed, files, config.seed, folder, for_recipe=not config.is_custom
    )


def _described_label(config: RunConfig, frames: Sequence[DataFrame], name: str) -> Label:
    from sparkdl_sync.cluster.spark.typed import columns, describing

    if not has_column(frames[0], name):
        raise _no_label(name, frames[0].columns)
    if separator := config.data.label_separator:
        return Label(column=columns.find(frames[0], name), kind="tags", separator=separator)
    if config.is_custom:
        return describing.describe_label(frames, name)
    return describing.describe_recipe_label(frames, name, config.data.task)


def has_column(frame: DataFrame, name: str) -> bool:
    """Tell whether a table has a column, in any letter case."""
    return name.casefold() in map(str.casefold, frame.columns)


def _no_label(name: str, names: Sequence[str]) -> UsageError:
    return UsageError(
        f"The table has no column '{name}' to predict.{did_you_mean(name, names)} It has: {some(names, 30)}. "
        "Name the label with data.label_column, or with label= in Python."
    )


def _check(layout: Layout, features: Sequence[Feature], label: str | None) -> None:
    is_alone = len(features) == 1
    if any(feature.column == label for feature in features) and not (is_alone and features[0].kind == "numbers"):
        raise UsageError(f"The label {label} is also a feature. Leave it out of the features.")
    if layout == "joined" and not is_alone and (ragged := [each.column for each in features if each.is_ragged]):
        raise UsageError(
            f"The rows of {ragged[0]} differ in length, so it cannot be joined with other columns. "
            "Give a dict of features, in which each is an argument of forward."
        )


def _with_tokenizers(
    features: Sequence[Feature], sources: Mapping[str, Source], folder: Location
) -> tuple[list[Feature], dict[str, bytes]]:
    """Fetch the tokenizer of each text, and give the features with their sizes."""
    sized = []
    files = {}
    for feature in features:
        source = sources.get(feature.name)
        if not isinstance(source, Text):
            sized.append(feature)
            continue
        from sparkdl_sync.recipes.text import pretrained

        tokenizer = files[str(feature.file)] = pretrained.tokenizer(source.tokenizer, source.max_tokens, folder)
        sized.append(feature.model_copy(update={"size": pretrained.vocabulary_size(tokenizer)}))
    return sized, files
