"""A command replaces only what sparkdl-sync wrote, and never its own input."""

import csv
import shutil
import subprocess
import zipfile

import pandas as pd
import pytest

import sparkdl_sync as sds
from sparkdl_sync.dataset.manifest import Manifest
from sparkdl_sync.errors import UsageError
from sparkdl_sync.report import page, trackers
from sparkdl_sync.runs.folder import RunFolder
from sparkdl_sync.storage import locate
from sparkdl_sync.storage.receipts import NAME
from tests import images
from tests.strangers import contents, edit, put
from tests.support import manifest_of


@pytest.fixture
def project(tmp_path, photos, dataset, exact_run):
    """The working folder holds `photos`, the dataset `data` and the finished `run`."""
    for name, folder in {"photos": photos, "data": dataset, "run": exact_run.path}.items():
        shutil.copytree(folder, tmp_path / name)
    return tmp_path


TABLES = ["tables/sales.parquet", "tables/stock.parquet", "tables/.git/HEAD", "tables/_raw/survey.xlsx"]
TRAIN = "train small-images --data data --run"
# Each has a command, the user's files, and words that the refusal must have.
REFUSALS = [
    ("predict run photos tables --overwrite", TABLES, ["sales.parquet", ".git/HEAD", "_raw/survey.xlsx"]),
    ("predict run photos tables", TABLES, ["never replaced"]),
    ("predict run data data/val --overwrite", [], ["data/val overlap"]),
    ("predict run data data --overwrite", [], ["an input"]),
    ("predict run data data/train --overwrite", [], ["never replaced"]),
    ("predict run data data/val/scores.parquet", [], ["overlap"]),
    ("predict run photos run --overwrite", [], ["is an input"]),
    ("predict run photos labels.csv --overwrite", ["labels.csv"], ["never replaced"]),
    ("predict run photos sales.parquet --overwrite", ["sales.parquet"], ["never replaced"]),
    ("predict run photos out.csv", [".out.csv.partial/notes.md"], ["notes.md"]),
    (
        "prepare photos data --overwrite",
        ["data/.git/HEAD", "data/_notes.md", "data/test/cats/own.jpg"],
        [".git/HEAD", "_notes.md", "test/cats/own.jpg"],
    ),
    ("prepare photos data --overwrite", ["data/train/part-09999.parquet"], ["train/part-09999.parquet"]),
    ("prepare photos data", ["data/_notes.md"], ["_notes.md"]),
    ("prepare photos mine --overwrite", ["mine/_manifest.json"], ["never replaced"]),
    ("prepare photos new", [".new.partial/work/notes.md"], ["notes.md"]),
    ("report run --out labels.csv", ["labels.csv"], ["not a report"]),
    ("report run --out run/model/model.safetensors", [], ["not a report"]),
    ("report run --out site", ["site/report.html"], ["not a report"]),
    ("inspect data --sheet photos/val/cat/000.png", [], ["not a sheet"]),
    ("inspect data --sheet holiday.jpg", ["holiday.jpg"], ["not a sheet"]),
    (f"{TRAIN} mine", ["mine/run.json", "mine/config.yaml", "mine/model/model.safetensors"], ["is not a run"]),
    (f"{TRAIN} mine", ["mine/.lease/1.json"], ["1.json"]),
    ("sweep small-images --data data --out study", ["study/curves.svg"], ["not a plot"]),
    ("sweep small-images --data data --out study", ["study/sweep.json"], ["not a sweep's table"]),
    ("pack backup.tar.gz", ["backup.tar.gz"], ["not a packed environment"]),
    ("demo --out mine", ["mine/data/survey.csv"], ["survey.csv"]),
    ("demo --out mine", ["mine/data/_manifest.json"], ["not a dataset"]),
]


@pytest.mark.parametrize(("line", "files", "words"), REFUSALS, ids=[line for line, _, _ in REFUSALS])
def test_a_command_that_would_destroy_a_file_is_refused_and_changes_nothing(line, files, words, cli, project):
    put(project, *files)
    before = contents(project)
    code, said = cli(*line.split())
    assert code == 2, said
    assert contents(project) == before
    assert [word for word in words if word not in said] == []
    assert "add --overwrite" not in said


@pytest.mark.parametrize("name", ["scores.csv", "scores.parquet"])
def test_our_own_predictions_are_replaced_only_when_asked(name, cli, project):
    read = pd.read_csv if name.endswith(".csv") else pd.read_parquet
    assert cli("predict", "run", "photos/val", name)[0] == 0
    code, said = cli("predict", "run", "photos/train", name)
    assert (code, "add --overwrite" in said, len(read(name))) == (2, True, 3)
    assert cli("predict", "run", "photos/train", name, "--overwrite")[0] == 0
    assert len(read(name)) == 9


def test_predictions_that_a_user_has_added_to_are_theirs(cli, project):
    assert cli("predict", "run", "photos/val", "scores.csv")[0] == 0
    with open("scores.csv", newline="") as file:
        rows = list(csv.reader(file))
    with open("scores.csv", "w", newline="") as file:
        csv.writer(file).writerows([*row, "checked"] for row in rows)
    before = contents(project)
    assert cli("predict", "run", "photos/val", "scores.csv", "--overwrite")[0] == 2
    assert contents(project) == before


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict run photos/val scores.csv --overwrite", "scores.csv"),
        ("predict run photos/val scores.parquet --overwrite", "scores.parquet"),
        ("inspect data --sheet sheet.png", "sheet.png"),
        ("report run", "run/report.html"),
        ("prepare photos data --overwrite", "data/_manifest.json"),
        ("prepare photos data --overwrite", "data/train/part-00000.parquet"),
    ],
)
def test_an_output_with_one_byte_changed_is_kept_and_the_refusals_command_frees_its_place(line, name, cli, project):
    assert cli(*line.split())[0] == 0
    edit(project / name)
    before = contents(project)
    code, said = cli(*line.split())
    assert (code, contents(project)) == (2, before)
    subprocess.run(said.rpartition("in it: ")[2], shell=True, check=True)
    assert cli(*line.split())[0] == 0


def test_an_output_of_one_kind_is_not_replaced_by_another(cli, project):
    assert cli("inspect", "data", "--sheet", "sheet.png")[0] == 0
    assert cli("predict", "run", "photos/val", "sheet.png", "--overwrite")[0] == 2


def test_in_a_yarn_container_its_own_folders_are_read_but_not_written(cli, project, tmp_path_factory, monkeypatch):
    mount = tmp_path_factory.mktemp("mount")
    monkeypatch.setenv("LOCAL_DIRS", f"/disk2/usercache/me/appcache/application_1_0001,{project}")
    assert cli("inspect", "data", "--sheet", "outside_yarn.png")[0] == 0
    monkeypatch.setenv("CONTAINER_ID", "container_1_0001_01_000001")
    before = contents(project)
    lines = ["predict run photos out.csv", "prepare photos new", "report run --out page.html", f"{TRAIN} new", "demo"]
    for line in [*lines, "export run model.onnx", "sweep small-images --data data --out new", "pack env.tar"]:
        code, said = cli(*line.split())
        assert (code, "YARN deletes" in said) == (2, True), said
    with pytest.raises(UsageError, match="YARN deletes"):
        sds.load("run").export("model.onnx")
    with pytest.raises(UsageError, match="YARN deletes"):
        sds.fit("tabular", data=pd.DataFrame({"x": [1.0, 2.0], "label": [0, 1]}), label="label", run="new")
    assert contents(project) == before
    assert cli("predict", "run", "photos/val", mount / "out.csv")[0] == 0


def test_scoring_an_archive_leaves_only_the_predictions(cli, project):
    with zipfile.ZipFile("new.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("photos/val/cat/000.png", "a.png")
    shutil.make_archive("more", "gztar", "photos/val")
    for source in ("new.zip", "more.tar.gz"):
        assert cli("predict", "run", source, f"out/{source}.csv")[0] == 0
    names = {entry.name for entry in (project / "out").iterdir()}
    assert names == {"more.tar.gz.csv", "new.zip.csv", f".more.tar.gz.csv{NAME}", f".new.zip.csv{NAME}"}


def test_a_link_to_a_dataset_stays_and_the_dataset_is_replaced(cli, project):
    (project / "link").symlink_to("data")
    assert cli("prepare", "photos", "link", "--overwrite")[0] == 0
    assert (project / "link").is_symlink()
    assert manifest_of(project / "data")["splits"]["train"]["rows"] == 9


def test_a_link_within_a_dataset_is_a_users_file(cli, project):
    (project / "data" / "val" / "originals").symlink_to(project / "photos")
    code, said = cli("prepare", "photos", "data", "--overwrite")
    assert (code, "val/originals" in said) == (2, True)


def test_a_file_that_arrives_in_a_dataset_while_it_is_being_replaced_is_kept(cli, project, monkeypatch):
    write = Manifest.write
    monkeypatch.setattr(Manifest, "write", lambda *given: (write(*given), put(project, "data/notes.md")))
    before = contents(project / "data")
    code, said = cli("prepare", "photos", "data", "--overwrite")
    assert (code, "notes.md" in said) == (2, True)
    assert contents(project / "data") == before | {"notes.md": b"A year of work.\n"}


@pytest.mark.parametrize("name", ["sheet.png", "sheet.jpg"])
def test_our_own_sheet_is_drawn_again(name, cli, project):
    assert cli("inspect", "data", "--sheet", name)[0] == 0
    first = (project / name).read_bytes()
    assert cli("prepare", "photos", "small")[0] == 0
    assert cli("inspect", "small", "--sheet", name)[0] == 0
    assert (project / name).read_bytes() != first


def test_a_run_does_not_replace_a_users_page_with_its_report(project, capsys):
    own = put(project / "run", "report.html")
    page.write_in_run(RunFolder(locate(project / "run")))
    assert contents(project / "run").items() >= own.items()
    assert "report --out FILE" in capsys.readouterr().err


def test_a_run_leaves_notes_in_its_page_and_keeps_a_page_that_has_no_receipt(project):
    run = RunFolder(locate(project / "run"))
    file = project / "run" / "report.html"
    noted = file.read_bytes().replace(b"</h1>", b"</h1>Epoch 3 was the best.")
    file.write_bytes(noted)
    page.write_in_run(run)
    assert file.read_bytes() == noted

    (project / "run" / f".report.html{NAME}").unlink()
    for _ in range(2):
        page.write_in_run(run)
    assert [kept.read_bytes() for kept in file.parent.glob("report-earlier-*.html")] == [noted]
    assert file.read_bytes() != noted


def test_runs_of_one_name_get_log_folders_of_their_own_and_a_file_in_the_way_is_refused(tmp_path):
    runs = [RunFolder(locate(tmp_path / path)) for path in ("a/run", "b/run", "other")]
    logs = locate(tmp_path / "logs")
    assert [place.name for _, place in trackers.log_folders(runs, logs)] == ["run", "run-2", "other"]
    put(tmp_path, "logs/other")
    with pytest.raises(UsageError, match="logs/other is a file"):
        trackers.log_folders(runs, logs)


def test_a_line_break_in_a_class_name_is_escaped_in_the_table(cli, tmp_path):
    images.class_folders(tmp_path / "odd", {"train/a\nb": 2, "train/cat": 3, "val/a\nb": 1, "val/cat": 1})
    assert cli("prepare", "odd", "data")[0] == 0
    table = cli("inspect", "data")[1].split("\n\n")[1].splitlines()
    assert [line.split()[:3] for line in table] == [
        ["class", "train", "val"],
        ["a\\nb", "2", "1"],
        ["cat", "3", "1"],
        ["all", "5", "2"],
    ]
    assert len({len(line.rstrip("# ")) for line in table}) == 1
