"""Decides the rule of each feature that a user has named, and puts a table's schema together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from sparkdl_sync.columns.column import Column
from sparkdl_sync.columns.declared import Declared, Source, column_of
from sparkdl_sync.columns.number import NumberColumn
from sparkdl_sync.columns.number_label import WeightColumn
from sparkdl_sync.columns.profile import Profile
from sparkdl_sync.columns.schema import WEIGHT, Layout, Schema, names_of, names_of_label
from sparkdl_sync.columns.sparse import SparseColumn
from sparkdl_sync.columns.text import Text
from sparkdl_sync.columns.traits import Trait
from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.selection import Selection
from sparkdl_sync.storage import Location

if TYPE_CHECKING:
    from sparkdl_sync.recipes.recipe import Recipe

# Vectors that are longer than this stay sparse if any row is, and shorter ones if every row is.
LONG_VECTOR = 4096


class Features(NamedTuple):
    """A table's features. Their vocabularies and statistics are yet to be found."""

    layout: Layout
    columns: Sequence[Column]
    profiles: Mapping[str, Profile]  # of their sources, the label and the weight
    sources: Mapping[str, Source] = {}  # as they were declared, by name


def decide_schema(
    recipe: Recipe, config: RunConfig, selection: Selection, folder: Location
) -> tuple[Schema, dict[str, bytes]]:
    """Give the schema, and the encoding files that do not follow from the rows. `folder` keeps what is fetched."""
    layout, features, profiles, sources = recipe.features(config, selection)
    features = [feature.beside(features) for feature in features]
    label = None
    weight = None
    if selection.label:
        _require_apart(selection.label, features)
        label = _label(recipe, config, selection, profiles).beside(features)
    if selection.weight:
        spelling = profiles[selection.weight].number_spelling()
        weight = WeightColumn(name=WEIGHT, source=selection.weight, stored=WEIGHT, spelling=spelling)
    files = recipe.fetch_files(config, folder)
    completed = []
    for feature in features:
        if isinstance(text := sources.get(feature.name), Text):
            from sparkdl_sync.recipes.text import pretrained

            name = str(feature.file)
            files[name] = files.get(name) or pretrained.tokenizer(text.tokenizer, text.max_tokens, folder)
            feature = feature.changed(size=pretrained.vocabulary_size(files[name]))
        if selection.table.has_types:
            feature = feature.changed(given_type=str(profiles[feature.source].type))
        completed.append(feature)
    schema = Schema(layout=layout, features=tuple(completed), label=label, weight=weight)
    for table in filter(None, [selection.table, selection.val_table]):
        recipe.check_rows(config, table, schema, files)
    return schema, files


def _label(recipe: Recipe, config: RunConfig, selection: Selection, profiles: Mapping[str, Profile]) -> Column:
    source = str(selection.label)
    declared = selection.declared_label
    if declared is None:
        return recipe.label(config, source, profiles[source])
    if not recipe.takes_declared_label:
        raise UsageError(f"No built-in recipe predicts an sds.{type(declared).__name__}. Give a model of your own.")
    profile = profiles.get(source) or Profile(selection.table.field(source).type)
    return declared.described(names_of_label(source), len(selection.sources), profile)


def named_features(selection: Selection, layout: Layout, sources: Mapping[str, Source]) -> Features:
    """Describe a dict of features. Only the columns whose rule depends on their values are surveyed."""
    fields = {name: selection.table.field(column_of(source)) for name, source in sources.items()}
    surveyed = [fields[name].name for name, each in sources.items() if isinstance(each, str) or each.needs_profile]
    profiles = {field.name: Profile(field.type) for field in fields.values()} | selection.survey(surveyed)
    columns = []
    for number, (name, source) in enumerate(sources.items()):
        names = names_of(name, fields[name].name, number)
        profile = profiles[fields[name].name]
        if isinstance(source, Declared):
            columns.append(source.described(names, number, profile))
        elif _stays_sparse(profile):
            columns.append(SparseColumn(**names, shape=profile.longest, size=profile.longest[0]))
        else:
            columns.append(NumberColumn.of(names, profile))
    return Features(layout, columns, profiles, sources)


def _stays_sparse(profile: Profile) -> bool:
    sparse = profile[Trait.SPARSE]
    return sparse == profile.rows or (sparse > 0 and profile.longest[0] > LONG_VECTOR)


def _require_apart(label: str, features: Sequence[Column]) -> None:
    """An autoencoder predicts its only input. Beside other features, the label gives the answer away."""
    sources = [source for feature in features for source in feature.sources]
    if label in sources and not (len(sources) == 1 and isinstance(features[0], NumberColumn)):
        raise UsageError(f"The label {label} is also a feature. Leave it out of the features.")
