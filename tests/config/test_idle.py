import pytest
import yaml

from sparkdl_sync.config.idle import Circumstances, idle_settings
from sparkdl_sync.config.resolve import given_settings, resolve
from sparkdl_sync.errors import UsageError
from sparkdl_sync.recipes.registry import recipe_of
from sparkdl_sync.schedule.rates import learning_rate, peak_rate
from sparkdl_sync.tasks.spec import OwnParts, TaskSpec


def sentences(recipe, settings, transform=None, **known):
    config = resolve(recipe, settings)
    spec = TaskSpec.for_images("ab", own=OwnParts(model=None, transform=transform))
    circumstances = Circumstances(peak_rate(config), **{"has_begun": True} | known)
    of_recipe = recipe_of(config).idle_settings(config, spec)
    return list(idle_settings(config, given_settings(recipe, settings), circumstances, of_recipe))


@pytest.mark.parametrize(
    ("recipe", "settings", "known", "reason"),
    [
        ("custom", {"lr.warmup_epochs": 1}, {}, "Set lr.warmup_from=0"),
        ("custom", {"lr.base_batch": 64}, {}, "lr.scaling is none"),
        ("custom", {"lr.decay_epochs": [30]}, {}, "the run ends at epochs=10"),
        ("custom", {"optimizer.momentum": 0.5}, {}, "the optimizer is adamw"),
        ("custom", {"image.size": 64}, {"transform": abs}, "your transform prepares the images"),
        ("custom", {"image.size": 64}, {"is_table": True}, "the data has no images"),
        ("custom", {"data.task": "regression"}, {}, "your model's outputs decide that"),
        ("tabular", {"text.max_tokens": 8}, {}, "the recipe is neither finetune-text nor"),
        ("finetune-text", {"data.categories": "shop"}, {}, "the recipe is not tabular"),
        ("finetune", {"image.plain_epochs": 1}, {}, "the features are computed only once"),
        ("small-images", {"compression_rank": 2}, {}, "compression is not powersgd"),
        ("small-images", {"data.label_column": "kind"}, {"is_prepared": True}, "the dataset is prepared"),
        ("imagenet-1h", {"image.shift": 4}, {}, "image.pipeline is not small"),
        ("fast-images", {"image.flip": True}, {}, "the run ends within image.plain_epochs=3"),
        ("imagenet-1h", {"finetune.weights": "file"}, {}, "Use init_from"),
        ("finetune", {"finetune.body_lr": 0.5}, {}, "finetune.mode is not full"),
    ],
)
def test_a_setting_without_effect_is_named_with_the_reason(recipe, settings, known, reason):
    (sentence,) = sentences(recipe, settings, **known)
    assert sentence.startswith(f"{next(iter(settings))} has no effect")
    assert reason in sentence


@pytest.mark.parametrize("recipe", ["custom", "imagenet-1h", "imagenet-short"])
@pytest.mark.parametrize(
    "setting",
    [
        {"lr.warmup_epochs": 3},
        {"lr.power": 3},
        {"lr.decay_factor": 0.5},
        {"lr.decay_epochs": [20]},
        {"lr.base_batch": 64},
    ],
    ids=str,
)
def test_a_setting_of_the_schedule_is_named_exactly_when_no_rate_changes(recipe, setting):
    def rates(config):
        return [learning_rate(config, step / 4) for step in range(4 * config.epochs)]

    assert bool(sentences(recipe, setting)) == (rates(resolve(recipe, setting)) == rates(resolve(recipe, {})))


def test_a_users_recipe_counts_as_given_and_its_base_does_not(tmp_path):
    (tmp_path / "recipe.yaml").write_text("base: finetune\noptimizer:\n  trust: 0.5\n")
    assert sentences(str(tmp_path / "recipe.yaml"), {}) == [
        "optimizer.trust has no effect, because the optimizer is adamw."
    ]
    assert sentences("finetune", {"lr.warmup": "none"}) == []


@pytest.mark.parametrize(
    ("recipe", "settings", "known"),
    [
        ("custom", {"balance": True}, {"has_named_classes": False}),
        ("custom", {"lr.warmup_epochs": 1}, {}),
        ("custom", {"optimizer.momentum": 0.5}, {}),
        ("custom", {"image.size": 64}, {"transform": abs}),
        ("custom", {"data.task": "regression"}, {}),
        ("small-images", {"image.randaugment": 9, "image.augment": False}, {}),
        ("small-images", {"compression_rank": 2}, {}),
        ("imagenet-1h", {"finetune.weights": "file"}, {}),
        ("finetune", {"finetune.body_lr": 0.5}, {}),
        ("tabular", {"lr.decay_epochs": [3]}, {}),
    ],
    ids=str,
)
def test_a_setting_that_asks_for_another_result_is_refused_unless_the_run_has_begun(recipe, settings, known):
    with pytest.raises(UsageError, match=f"leave {next(iter(settings))} out"):
        sentences(recipe, settings, has_begun=False, **known)
    assert sentences(recipe, settings, has_begun=True, **known)


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("custom", {"cuda_graph": True}),
        ("custom", {"data.task": "classification"}),
        ("small-images", {"optimizer.momentum": 0.5, "optimizer.name": "adamw"}),
        ("imagenet-1h", {"lr.warmup_epochs": 3, "batch_size": 256}),
        ("imagenet-1h", {"lr.decay_epochs": [30], "epochs": 2}),
    ],
    ids=str,
)
def test_a_setting_that_leaves_the_run_as_it_was_asked_for_is_only_named(recipe, settings):
    assert sentences(recipe, settings, has_begun=False)


@pytest.mark.parametrize("recipe", ["finetune", "tabular", "fast-images"])
def test_a_runs_own_settings_serve_as_a_recipe(recipe, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(resolve(recipe, {}).model_dump(mode="json")))
    assert sentences(str(tmp_path / "config.yaml"), {}, has_begun=False, has_named_classes=False) == []
