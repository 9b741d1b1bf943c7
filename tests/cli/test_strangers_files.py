"""Every command that writes is run among files that it did not write, and none of them is lost or changed.

The commands are real, but Spark and the workers are stood in for. test_full_disk.py has real workers among such files.
"""

import contextlib
import shutil

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pyspark.ml.util import DefaultParamsWriter

import sparkdl_sync as sds
from sparkdl_sync.api import demo, fitting
from sparkdl_sync.cluster.provision import environment
from sparkdl_sync.driver import attempts, gangs
from sparkdl_sync.estimator import saving
from sparkdl_sync.storage import locate
from tests.inline import cleared
from tests.strangers import contents, put
from tests.support import plain_processes, write_dataset

REFUSED = 2
STOPPED = 75
SAVE_STAGE = "save a stage"
# Each has a command, the code with which it ends if it is not refused, and names that it may write under.
COMMANDS = {
    "prepare": (
        "prepare {photos} out --overwrite",
        0,
        "out out/_manifest.json out/_skipped.jsonl out/train/part-00007.parquet .out.partial .out.partial/dataset",
    ),
    "predict": ("predict {run} {photos}/val out.csv --overwrite", 0, "out.csv .out.csv.partial .out.csv.partial/out"),
    "report": ("report {run} --out out", 0, "out out/report.html"),
    "inspect": ("inspect {data} --sheet out.png", 0, "out.png"),
    "train": (
        "train small-images --data {data} --run out --workers 1 device=cpu",
        STOPPED,
        "out out/run.json out/config.yaml out/status.json out/events.jsonl out/report.html out/review.json "
        "out/model/model.json out/model/model.safetensors out/checkpoints out/.lease out/.events out/.data",
    ),
    "sweep": (
        "sweep small-images --data {data} --out out --vary epochs=1 device=cpu",
        STOPPED,
        "out out/sweep.json out/sweep.html out/curves.svg out/batch-size.svg out/batch-size-at-end.svg "
        "out/epochs=1/seed-0/run.json",
    ),
    "pack": ("pack out.tar.gz", 0, "out.tar.gz"),
    "demo": (
        "demo --out out",
        STOPPED,
        "out out/data out/data/_manifest.json out/.data.partial out/run/run.json out/run-2",
    ),
    "stage": (SAVE_STAGE, 0, "out out/metadata out/sparkdl-sync out/sparkdl-sync/model.json.bak"),
}
USUAL_NAMES = [".git/HEAD", ".env", "_notes.md", "_raw/survey.xlsx", "sales.parquet", "cats/own.jpg", "1.json"]


@pytest.fixture(scope="module")
def small_dataset(photos, tmp_path_factory):
    return write_dataset(photos, tmp_path_factory.mktemp("small") / "data")


@pytest.fixture
def _stand_ins(monkeypatch, photos, tmp_path):
    def stop_after_preflight(launcher, job, on_message, *_):
        on_message(cleared())
        raise sds.RunStoppedError("The test has seen enough.")

    def save_metadata(stage, path, *_, **__):
        (locate(path) / "metadata" / "part-00000").write(b"{}", exclusive=True)

    monkeypatch.setattr(attempts, "run_gang", stop_after_preflight)
    monkeypatch.setattr("sparkdl_sync.driver.side_by_side._POLL_SECONDS", 0.005)
    for module in (gangs, fitting):
        monkeypatch.setattr(module, "on_spark", lambda _: plain_processes)
    monkeypatch.setattr(demo, "spark_context", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(demo, "PACKAGE", shutil.copytree(photos, tmp_path / "package" / "sample").parent)
    monkeypatch.setattr(environment, "members", lambda **_: {"bin/python": environment._LAUNCHER.encode()})
    monkeypatch.setattr(saving, "_spark", lambda: None)
    monkeypatch.setattr(DefaultParamsWriter, "saveMetadata", save_metadata)


def save_stage():
    try:
        sds.Estimator("small-images").write().overwrite().save("out")
    except sds.UsageError as error:
        return REFUSED, str(error)
    return 0, ""


def put_where_free(folder, paths):
    written = {}
    for path in paths:
        if not (folder / path).exists() and not any(above.is_file() for above in (folder / path).parents):
            written |= put(folder, path)
    return written


@pytest.mark.usefixtures("_stand_ins")
@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_loses_or_changes_a_strangers_file(name, cli, photos, small_dataset, exact_run, tmp_path_factory):
    line, usual_code, own_names = COMMANDS[name]
    words = [word.format(photos=photos, data=small_dataset, run=exact_run.path) for word in line.split()]
    places = st.sampled_from(own_names.split())
    paths = places | st.builds("{}/{}".format, places, st.sampled_from(USUAL_NAMES))

    def run_in(folder):
        with contextlib.chdir(folder):
            return save_stage() if line == SAVE_STAGE else cli(*words)

    earlier = tmp_path_factory.mktemp("earlier")
    code, said = run_in(earlier)
    assert (code, bool(contents(earlier))) == (usual_code, True), said
    codes = set()

    # Drawing a sheet is slow, and it has only one name to collide with.
    @settings(max_examples=6 if name == "inspect" else 20)
    @given(paths=st.lists(paths, min_size=1, max_size=3), has_run_before=st.booleans())
    @example(paths=[], has_run_before=True)
    def check(paths, has_run_before):
        folder = tmp_path_factory.mktemp("strangers")
        if has_run_before:
            shutil.copytree(earlier, folder, dirs_exist_ok=True)
        strangers = put_where_free(folder, paths)
        beside = put(folder, *USUAL_NAMES)
        code, said = run_in(folder)
        assert contents(folder).items() >= (strangers | beside).items()
        assert code == usual_code or (code == REFUSED and strangers), said
        codes.add(code)

    check()
    assert codes == {usual_code, REFUSED}
