"""Finds a recipe by the name of its kind. A stored file gives only that name, and never a module to import."""

from __future__ import annotations

import sys
from importlib.metadata import entry_points

import cloudpickle

from sparkdl_sync.config.schema import RunConfig
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.recipes.chat.recipe import ChatRecipe
from sparkdl_sync.recipes.custom.recipe import CustomRecipe
from sparkdl_sync.recipes.images.recipe import ImageRecipe
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.recipes.tabular.recipe import TabularRecipe
from sparkdl_sync.recipes.text.recipe import TextRecipe

ENTRY_POINTS = "sparkdl_sync.recipes"
_BUILT_IN = {each.kind: each for each in (ImageRecipe, TabularRecipe, TextRecipe, ChatRecipe, CustomRecipe)}
_registered: dict[str, type[Recipe]] = {}


def register(recipe: type[Recipe]) -> type[Recipe]:
    """Make a recipe known by its `kind`. Its module travels with each job, so that executors need no copy of it."""
    kind = getattr(recipe, "kind", None)
    if kind is None or kind in _BUILT_IN:
        raise UsageError(f'{recipe.__name__} needs a name of its own, as in kind = "ratings".')
    # The same module may run again, as a notebook's cell does.
    if (home := _registered.get(kind, recipe).__module__) != recipe.__module__:
        raise UsageError(f"{home} has already registered the kind '{kind}'. Give {recipe.__name__} another.")
    cloudpickle.register_pickle_by_value(sys.modules[recipe.__module__])
    _registered[kind] = recipe
    return recipe


def recipe_named(kind: str) -> Recipe:
    """Give a recipe that is built in, registered, or an entry point of an installed package."""
    known = _BUILT_IN | _registered
    if kind in known:
        return known[kind]()
    installed = entry_points(group=ENTRY_POINTS)
    if kind not in installed.names:
        raise UsageError(
            f"No recipe is registered for domain={kind}.{did_you_mean(kind, [*known, *installed.names])} "
            f"Import the module that registers it first, or install a package that lists it under {ENTRY_POINTS}."
        )
    recipe: Recipe = installed[kind].load()()
    if getattr(recipe, "kind", None) != kind:
        raise UsageError(f'The entry point {kind} of {ENTRY_POINTS} must name a Recipe with kind = "{kind}".')
    return recipe


def recipe_of(config: RunConfig) -> Recipe:
    """Give the recipe of a run."""
    return recipe_named(config.kind).variant(config)
