import pytest
import torch

from sparkdl_sync.config.resolve import resolve
from sparkdl_sync.schedule.rates import learning_rate
from sparkdl_sync.schedule.steps import Geometry

IMAGENET = 1_281_167


def test_rates_at_batch_8192_equal_the_papers_formula_at_every_iteration():
    expected = []
    for epoch in range(90):
        for first_image in range(0, IMAGENET, 8192):
            progress, peak = epoch + first_image / IMAGENET, 0.1 * 8192 / 256
            if epoch < 5:
                expected.append(0.1 + (peak - 0.1) * progress / 5)
            else:
                expected.append(peak / (1 if epoch < 30 else 10 if epoch < 60 else 100 if epoch < 80 else 1000))
    config = resolve("imagenet-1h", {})
    geometry = Geometry.of(config, IMAGENET)
    steps = geometry.steps(0, geometry.total_steps(config.epochs, None))
    assert [learning_rate(config, s.samples_before / IMAGENET) for s in steps] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "at_start", "at_four", "at_five"),
    [
        ({"lr.warmup": "constant"}, 0.1, 0.1, 3.2),
        ({"lr.warmup": "none"}, 3.2, 3.2, 3.2),
        ({"lr.scaling": "none"}, 0.1, 0.1, 0.1),
        ({"lr.scaling": "sqrt", "batch_size": 1024}, 0.1, 0.18, 0.2),
        ({"batch_size": 64}, 0.025, 0.025, 0.025),
        ({"batch_size": 256, "epochs": 10, "lr.decay_fractions": [0.45]}, 0.1, 0.1, 0.01),
    ],
)
def test_the_papers_variants(settings, at_start, at_four, at_five):
    config = resolve("imagenet-1h", settings)
    assert [learning_rate(config, epoch) for epoch in (0, 4, 5)] == pytest.approx([at_start, at_four, at_five])


@pytest.mark.parametrize("decay", ["cosine", "polynomial"])
def test_a_smooth_decay_equals_torchs_after_the_warmup(decay):
    config = resolve("imagenet-short", {"lr.decay": decay})
    optimizer = torch.optim.SGD([torch.zeros(1)], 10.5)
    schedules = torch.optim.lr_scheduler
    theirs = (
        schedules.CosineAnnealingLR(optimizer, 35) if decay == "cosine" else schedules.PolynomialLR(optimizer, 35, 2)
    )
    assert [learning_rate(config, epoch) for epoch in (0, 1)] == [0, 5.25]
    for epoch in range(2, 37):
        assert learning_rate(config, epoch) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
