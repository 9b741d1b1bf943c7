"""Turns a recipe and its overrides into a RunConfig, or into an error that names the fix."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from sparkdl_sync.config import metric_names, yaml_text
from sparkdl_sync.config.schema import RunConfig, flatten
from sparkdl_sync.errors import UsageError, did_you_mean
from sparkdl_sync.resources import shipped
from sparkdl_sync.storage import locate

_MAY_BE_NONE = (
    "patience",
    "ema",
    "clip_norm",
    "min_steps",
    "max_steps",
    "lora.rank",
    "budget.time",
    "budget.gpu_hours",
)
_DEFAULTS = flatten(RunConfig().model_dump())
_SPELT_OUT = {"model", "lanes", "exact", "lr", "optimizer", "image", "data", "finetune", "checkpoint", "loader"}
# By default, hogwild's workers meet after so many steps.
_HOGWILD_STEPS = 100
# What other tools call our settings.
_OTHER_NAMES = {"lr": "lr.base", "learning_rate": "lr.base", "batch": "batch_size", "steps": "max_steps"}


def built_in_recipes() -> dict[str, Path]:
    """Give the file of each built-in recipe, by name."""
    return {path.stem: path for path in sorted((shipped("conf") / "recipes").glob("*.yaml"))}


def resolve(recipe: str, overrides: Mapping[str, Any]) -> RunConfig:
    """Give the settings of a built-in recipe or a YAML file. Overrides may be nested or dotted."""
    return validate(unchecked(recipe, overrides))


def unchecked(recipe: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Give those settings by dotted name, as they were written."""
    return overridden(_read_recipe(recipe), flatten(dict(overrides)))


def given_settings(recipe: str, overrides: Mapping[str, Any]) -> list[str]:
    """Name the settings that the user chose: the overrides, and what their own recipe changes in its base."""
    changed = []
    if recipe not in built_in_recipes():
        tree = read_tree(recipe, {})
        # A run's config.yaml spells out every setting, and so does not show which were chosen.
        if tree.keys() >= _SPELT_OUT:
            return list(flatten(dict(overrides)))
        base = tree.get("base")
        before = flatten(validate(_read_recipe(base) if base else {}).model_dump())
        after = flatten(resolve(recipe, overrides).model_dump())
        changed = [name for name in after if after[name] != before[name]]
    return list(dict.fromkeys([*changed, *flatten(dict(overrides))]))


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Read the `key=value` words of a command line."""
    settings = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not equals or not key:
            raise UsageError(f"'{pair}' is not a setting. Write settings as key=value, such as epochs=5.")
        structured = value.startswith(("[", "{")) or value == "null"
        settings[key] = yaml_text.parse(value, key) if structured else value
    return settings


def validate(settings: Mapping[str, Any]) -> RunConfig:
    """Validate settings given by dotted name."""
    if settings.get("batch_size") == "auto":
        micro, base = (settings.get(name, _DEFAULTS[name]) for name in ("micro_batch", "lr.base_batch"))
        known = validate({"micro_batch": micro, "batch_size": micro, "lr.base_batch": base})
        first = max(2, known.lr.base_batch // known.micro_batch) * known.micro_batch
        settings = {**settings, "batch_size": first, "growth.enabled": True}
    if settings.get("updates") == "hogwild":
        settings = {"local_steps": _HOGWILD_STEPS, "device": "cpu", **settings}
    tree: dict[str, Any] = {}
    for name, value in settings.items():
        if name.startswith("require.") and name != "require.no_worse_than":
            # On a command line, require.NAME<=0.2 is cut at its equals sign.
            metric = metric_names.full_name(name.removeprefix("require.").rstrip("<>"))
            tree.setdefault("require", {})[metric] = f"{name[-1]}={value}" if name[-1] in "<>" else value
            continue
        if name not in _DEFAULTS:
            if value is None and _members(name):
                continue
            raise UsageError(_unknown(name))
        section, _, key = name.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[key] = _as_list(
            name, os.fspath(value) if isinstance(value, os.PathLike) else value
        )
    try:
        return RunConfig.model_validate(tree)
    except ValidationError as error:
        raise UsageError("\n".join(_explain(problem, settings) for problem in error.errors())) from None


def _read_recipe(recipe: str) -> dict[str, Any]:
    tree = read_tree(recipe, built_in_recipes())
    if "sweep" in tree:
        raise UsageError(f"{recipe} describes many runs. Give it to `sparkdl-sync sweep`.")
    return settings_in(tree, recipe)


def read_tree(recipe: str, built_in: Mapping[str, Path]) -> dict[str, Any]:
    """Read a recipe's YAML, given its built-in name or its path."""
    location = locate(built_in.get(recipe, recipe))
    info = location.info()
    if info is None or info.is_dir:
        raise UsageError(
            f"There is no recipe '{recipe}'.{did_you_mean(recipe, built_in)} "
            f"Give a YAML file or one of: {', '.join(built_in)}."
        )
    if info.size > yaml_text.MAX_BYTES:
        raise UsageError(f"{recipe} has {info.size:,} bytes; a recipe has at most {yaml_text.MAX_BYTES:,}.")
    tree = yaml_text.parse(location.read(), recipe)
    if not isinstance(tree, dict):
        raise UsageError(f"{recipe} holds no settings. Write one on each line, such as 'epochs: 5'.")
    return tree


def settings_in(tree: dict[str, Any], recipe: str) -> dict[str, Any]:
    """Give a recipe's settings by dotted name, on top of those of its `base`."""
    base = tree.pop("base", None)
    built_in = built_in_recipes()
    if base is not None and str(base) not in built_in:
        raise UsageError(f"{recipe}: base is '{base}', but must be one of: {', '.join(built_in)}.")
    return overridden(_read_recipe(base) if base else {}, flatten(tree))


def overridden(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply changes to some settings. Epochs that are given are meant exactly, so they turn min_steps off."""
    return settings | ({"min_steps": None} if "epochs" in changes else {}) | changes


def _as_list(name: str, value: Any) -> Any:
    """Let a list be written as `30,60,80` or `30`, which a shell leaves alone, and no value as `none`."""
    if value is None or (isinstance(value, str) and value == "none"):
        if name == "track":
            return ()
        if name in _MAY_BE_NONE:
            return None
    if isinstance(_DEFAULTS[name], tuple) and isinstance(value, (str, int, float)):
        return [part.strip() for part in str(value).split(",") if part.strip()]
    return value


def _members(section: str) -> list[str]:
    return [name for name in _DEFAULTS if name.startswith(f"{section}.")]


def _unknown(name: str) -> str:
    if name in ("workers", "data", "run", "master"):
        return f"{name} is not a setting of the recipe. Give it as --{name}."
    same_key = [known for known in _DEFAULTS if known.rpartition(".")[2] == name.rpartition(".")[2]]
    meant = _OTHER_NAMES.get(name) or next(iter(same_key), None)
    hint = f" Did you mean {meant}?" if meant else did_you_mean(name, _DEFAULTS)
    choices = _members(name.partition(".")[0]) or sorted({known.partition(".")[0] for known in _DEFAULTS})
    return f"There is no setting '{name}'.{hint or ' Settings are: ' + ', '.join(choices) + '.'}"


def _explain(problem: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ")
    name = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if not name:
        return message
    if problem["type"] == "missing":
        message = "it needs three values, for red, green and blue"
    choices = problem.get("ctx", {}).get("expected", "").split("'")[1::2]
    hint = did_you_mean(str(problem["input"]), choices)
    return f"{name}={settings.get(name)} is not valid: {message.replace('Input should', 'it should')}.{hint}"
