"""Programs written against a pinned release keep working: things may be added, and nothing removed or changed."""

import json

import pytest

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.config.schema import RunConfig, flatten
from tests.release import interface
from tests.release.releases import RELEASES

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIABLE = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def released(request):
    return json.loads((request.param / "interface.json").read_text())


def broken_calls(before, now):
    """The names of the parameters for which a call that suited `before` would now fail or mean something else."""
    current = {parameter["name"]: parameter for parameter in now}
    broken = []
    for position, old in enumerate(before):
        new = current.pop(old["name"], None)
        if new is None or old["default"] not in (None, new["default"]):
            is_kept = False
        elif old["kind"] in POSITIONAL:
            is_kept = now.index(new) == position and new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD")
        else:
            is_kept = new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD")
        if not is_kept:
            broken.append(old["name"])
    return broken + [name for name, new in current.items() if new["default"] is None and new["kind"] not in VARIABLE]


@pytest.mark.parametrize(
    ("now", "broken"),
    [
        (lambda a, b=1, *, c=2: None, []),
        (lambda a=0, b=1, c=2, *, d=3, **rest: None, []),
        (lambda a, b=5, *, c=2: None, ["b"]),
        (lambda a, new=0, b=1, *, c=2: None, ["b"]),
        (lambda a, *, b=1, c=2: None, ["b"]),
        (lambda a, b=1: None, ["c"]),
        (lambda a, b=1, *, c=2, d: None, ["d"]),
    ],
)
def test_the_comparison_of_signatures_allows_additions_and_nothing_else(now, broken):
    before = interface.parameters_of(lambda a, b=1, *, c=2: None)
    assert broken_calls(before, interface.parameters_of(now)) == broken


def test_public_functions_and_classes_keep_their_arguments_members_bases_and_exit_codes(released):
    current = interface.public_names()
    for name, before in released["names"].items():
        now = current[name]
        assert broken_calls(before["parameters"], now["parameters"]) == [], name
        assert set(before.get("bases", [])) <= set(now.get("bases", [])), name
        assert before.get("exit_code") == now.get("exit_code"), name
        for member, parameters in before.get("members", {}).items():
            assert (now["members"][member] is None) == (parameters is None), f"{name}.{member}"
            assert broken_calls(parameters or [], now["members"][member] or []) == [], f"{name}.{member}"


def test_spark_ml_stages_keep_their_params_and_defaults(released):
    current = interface.stage_params()
    for stage, params in released["stage_params"].items():
        assert {name: current[stage][name] for name in params} == params


def test_commands_keep_their_arguments_and_flags(released):
    current = interface.commands()
    for name, before in released["commands"].items():
        assert current[name]["arguments"][: len(before["arguments"])] == before["arguments"]
        flags = current[name]["flags"]
        for flag, old in before["flags"].items():
            assert flags[flag]["takes_value"] == old["takes_value"], f"{name} {flag}"
            assert set(old["choices"]) <= set(flags[flag]["choices"]), f"{name} {flag}"
            assert old["default"] in (None, flags[flag]["default"]), f"{name} {flag}"
        for flag in filter(lambda flag: flags[flag]["required"], flags):
            assert before["flags"][flag]["required"], f"{name} {flag}"


# The changelog has the upgrade step.
CHANGED = {"image.flip": False}
CHANGED_IN_TABULAR = {"epochs", "min_steps", "optimizer.name", "optimizer.weight_decay"}
CHANGED_IN_TABULAR |= {"lr.base", "lr.base_batch", "lr.warmup_from", "lr.warmup_epochs"}


def test_settings_keep_their_names_and_defaults(released):
    defaults = flatten(RunConfig().model_dump(mode="json"))
    assert {name: defaults[name] for name in released["settings"]} == released["settings"] | CHANGED


def test_recipes_keep_their_values(released):
    for recipe, values in released["recipes"].items():
        expected = released["settings"] | values | ({} if recipe.startswith("imagenet") else CHANGED)
        resolved = flatten(resolve(recipe, {}).model_dump(mode="json"))
        changed = {name for name in expected if resolved[name] != expected[name]}
        assert changed == (CHANGED_IN_TABULAR if recipe == "tabular" else set()), recipe
