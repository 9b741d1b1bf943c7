"""What needs no browser: pages and plots from the stored runs of a release."""

import json
import sys
from unittest import mock
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkdl_sync.config.sweep import cases
from sparkdl_sync.report import notebook, page, sweep
from sparkdl_sync.report.charts import ticks
from sparkdl_sync.report.summary import PHASES, StepTime, bottleneck
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.runs.messages import StepTaken
from sparkdl_sync.storage import locate
from tests.release.releases import RELEASES, unpacked

MARKUP = '<marquee onstart="x">'
ESCAPED = "&lt;marquee onstart=&#34;x&#34;&gt;"


@pytest.fixture
def stored(tmp_path):
    with unpacked(RELEASES[0], tmp_path) as files:
        yield files


@pytest.fixture
def marked_up_run(stored):
    """A finished run whose folder, classes and files are named with markup."""
    folder = RunFolder(locate(stored.run("built-in-finished").rename(stored.run(MARKUP))))
    mistake = {"id": MARKUP, "jpeg": MARKUP, "label": 0, "prediction": 1, "probability": 0.5}
    change_review(folder, classes=[MARKUP] * 3, worst=[mistake])
    return folder


@pytest.fixture
def sweep_files():
    found = [
        sweep.Row(case, ["succeeded"], [0.2], [0.1], [9], [(0.5, 2.0), (1.5, 1.0)])
        for case in cases("small-images", {}, ["batch_size=32,64"], None)
    ]
    return sweep.files(found, MARKUP)


def change_review(folder, **changes):
    folder.review_file.write_json(json.loads(folder.review_file.read()) | changes)


@pytest.mark.parametrize("render", [lambda run: page.page([run]), lambda run: page.page([run, run]), notebook.run_html])
def test_a_users_names_stay_text(render, marked_up_run):
    html = render(marked_up_run)
    assert "<marquee" not in html
    assert ESCAPED in html
    assert "<polyline" in html


def test_of_many_classes_the_matrix_shows_the_most_confused(stored):
    folder = RunFolder(locate(stored.run("built-in-finished")))
    confusion = [[label, label, 5] for label in range(30)] + [[28, 29, 3]]
    change_review(folder, classes=[f"class {label}" for label in range(30)], confusion=confusion, worst=[])
    html = page.page([folder])
    assert "the 20 most confused" in html
    assert html.count("<th>class ") == 20
    assert "<th>class 29</th>" in html


def test_a_new_report_and_a_released_one_are_recognised_as_ours(stored):
    folder = RunFolder(locate(stored.run("built-in-finished")))
    report = folder.root / "report.html"
    assert page.PAGE.looks_like(report)
    page.write([folder], report)
    assert page.PAGE.looks_like(report)


@pytest.mark.parametrize("name", ["sweep.html", "curves.svg"])
def test_a_released_sweeps_file_is_recognised_as_ours(name, stored):
    assert sweep.OUTPUTS[name].looks_like(locate(stored.root / "sweep" / name))


@pytest.mark.parametrize("name", ["sweep.html", "curves.svg", "batch-size.svg", "batch-size-at-end.svg"])
def test_a_new_sweeps_file_is_recognised_as_ours(name, sweep_files, tmp_path):
    (tmp_path / name).write_text(sweep_files[name])
    assert sweep.OUTPUTS[name].looks_like(locate(tmp_path / name))


def test_a_sweeps_plots_are_valid_svg_and_stand_in_its_page(sweep_files):
    for name, lines in {"curves.svg": 2, "batch-size.svg": 1}.items():
        assert len(ElementTree.fromstring(sweep_files[name]).findall(".//{*}polyline")) == lines
        assert sweep_files[name] in sweep_files["sweep.html"]
    assert f"<h1>{ESCAPED}</h1>" in sweep_files["sweep.html"]


def test_the_study_of_methods_has_a_line_for_each_and_its_last_errors_have_their_own_plot():
    found = [sweep.Row(case, ["succeeded"], [0.2], [0.1], [9]) for case in cases("large-batch-methods", {}, [], None)]
    files = sweep.files(found, "study")
    for name, shown, other in [("batch-size.svg", "20%", "10%"), ("batch-size-at-end.svg", "10%", "20%")]:
        plot = ElementTree.fromstring(files[name])
        texts = ["".join(text.itertext()).lstrip("\N{BLACK CIRCLE} ") for text in plot.findall(".//{*}text")]
        assert texts[-5:] == ["SGD", "clipped SGD", "LARS", "LAMB", "Muon"]
        assert {"128", "8,192", shown} <= set(texts)
        assert other not in texts


@pytest.mark.parametrize(
    ("workers", "words"),
    [
        ([(6, 3, 1), (6, 3, 1)], "loading data, which takes 60%"),
        ([(0, 2, 8), (0, 2, 8)], "exchange of gradients, which takes 80%"),
        (
            [(0, 2, 8), (0, 9, 1)],
            "computing, which takes 90% of a step, so more or faster workers would help. The others wait for rank 1",
        ),
    ],
)
def test_the_bottleneck_is_named_and_waiting_for_a_slow_worker_is_not_blamed_on_the_network(workers, words):
    assert words in bottleneck([StepTime("host", dict(zip(PHASES, seconds, strict=True))) for seconds in workers])


@given(st.floats(-(2.0**30), 2.0**30, width=32), st.floats(0, 2.0**30, width=32))
def test_an_axis_covers_its_values_in_a_few_ticks(low, span):
    marks = ticks(low, low + span)
    assert 2 <= len(marks) <= 8
    assert marks[0] - abs(low) * 1e-6 <= low <= low + span <= marks[-1] + abs(marks[-1]) * 1e-6


def test_the_live_view_shows_a_bar_and_the_loss(monkeypatch):
    display = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", display)
    view = notebook.LiveView({"total_steps": 10, "best_step": None})
    view.show(StepTaken(step=3, epoch=1, lr=0.1, train_loss=0.5))
    view.draw()
    html = display.display().update.call_args.args[0]["text/html"]
    assert '<progress value="3" max="10"' in html
    assert "<polyline" in html
