"""Decides the schema by which a run reads a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import Source, column_of
from sparkdl_sync.columns.image import Image
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_label import WeightColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import WEIGHT, Layout, Schema
from sparkdl_sync.columns.text import Text
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.encoding_files import TRANSFORMER
from sparkdl_sync.recipes import labels
from sparkdl_sync.recipes.custom.columns import ModelNeeds, check_large_integers, joined
from sparkdl_sync.recipes.features import named_features, profiles_for
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.recipes.tabular.columns import table_features
from sparkdl_sync.recipes.text.columns import text_column
from sparkdl_sync.sources import image_columns
from sparkdl_sync.storage import Location


def decide_schema(
    config: RunConfig, selection: Selection, needs: ModelNeeds, folder: Location
) -> tuple[Schema, dict[str, bytes]]:
    """Give the schema, and the encoding files that do not follow from the rows. `folder` keeps what is fetched."""
    layout: Layout = "table"
    sources: Mapping[str, Source] = {}
    if config.domain == "table":
        features, profiles = table_features(selection, config.data.categories)
    else:
        layout, sources = _sources(config, selection, needs)
        profiles = profiles_for(selection, sources)
        features = named_features(selection, sources, profiles)
    label = None
    if selection.label:
        describe = labels.label_by_type if config.is_custom else labels.label_by_values
        label = describe(selection.label, profiles[selection.label], config.data)
        _require_apart(selection.label, features)
    if layout == "joined":
        numeric_label = label.source if isinstance(label, NumberColumn) else None
        check_large_integers([feature.source for feature in features], numeric_label, profiles, needs)
        features = joined(features, profiles)
    features, files = _with_tokenizers(features, sources, folder)
    if config.domain == "text":
        from sparkdl_sync.recipes.text import pretrained

        files[TRANSFORMER] = pretrained.architecture(config.model, folder)
    if selection.table.has_types:
        features = [each.changed(given_type=str(profiles[each.source].type)) for each in features]
    weight = _weight(selection.weight, profiles[selection.weight]) if selection.weight else None
    return Schema(layout=layout, features=tuple(features), label=label, weight=weight), files


def _sources(config: RunConfig, selection: Selection, needs: ModelNeeds) -> tuple[Layout, Mapping[str, Source]]:
    sources = selection.sources
    if config.domain == "text":
        named = list(map(column_of, sources.values()))
        column = text_column(selection.table, named, selection.others, "data.features, or with features= in Python")
        return "single", {"text": Text(column, config.model, config.text.max_tokens)}
    if isinstance(selection.features, Mapping):
        if config.is_custom:
            return "named", sources
        if [type(source) for source in sources.values()] != [Image]:
            raise UsageError("This recipe trains on images alone. For a dict of features, give a model of your own.")
        return "single", sources
    schema = selection.table.partitions.schema
    if numbers := image_columns.number_columns(schema, selection.features):
        if not config.is_custom:
            raise UsageError("This recipe trains on images. For columns of numbers, use tabular or your own model.")
        return "named" if len(needs.arguments) > 1 else "joined", {name: name for name in numbers}
    named_image = next(iter(sources), None) or config.data.image_column
    return "single", {
        "image": Image(named_image or image_columns.image_column(schema, "the table", "data.image_column"))
    }


def _require_apart(label: str, features: Sequence[Column]) -> None:
    """An autoencoder predicts its only input. Beside other features, the label gives the answer away."""
    sources = [source for feature in features for source in feature.sources]
    if label in sources and not (len(sources) == 1 and isinstance(features[0], NumberColumn)):
        raise UsageError(f"The label {label} is also a feature. Leave it out of the features.")


def _weight(source: str, profile: Profile) -> WeightColumn:
    return WeightColumn(name=WEIGHT, source=source, stored=WEIGHT, spelling=profile.number_spelling())


def _with_tokenizers(
    features: Sequence[Column], sources: Mapping[str, Source], folder: Location
) -> tuple[list[Column], dict[str, bytes]]:
    """Fetch the tokenizer of each text, and give the features with their sizes."""
    sized = []
    files = {}
    for feature in features:
        source = sources.get(feature.name)
        if isinstance(source, Text):
            from sparkdl_sync.recipes.text import pretrained

            tokenizer = files[str(feature.file)] = pretrained.tokenizer(source.tokenizer, source.max_tokens, folder)
            feature = feature.changed(size=pretrained.vocabulary_size(tokenizer))
        sized.append(feature)
    return sized, files
