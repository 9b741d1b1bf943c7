"""Builds a task as a worker would."""

from sparkdl_sync.recipes.registry import recipe_of


def build_task(config, spec, device):
    return recipe_of(config).task(config, spec, device)
