import shutil

import pytest

import sparkdl_sync as sds
from sparkdl_sync.dataset.writing.staging import require_free, staged
from sparkdl_sync.errors import RunBusyError, UsageError
from sparkdl_sync.storage import locate


def test_a_folder_that_is_not_a_dataset_is_never_replaced(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(UsageError, match="never replaced"):
        require_free(locate(tmp_path), overwrite=True)


def test_a_run_kept_inside_a_dataset_is_not_overwritten_with_it(dataset, tmp_path):
    (shutil.copytree(dataset, tmp_path / "data") / "run").mkdir()
    with pytest.raises(UsageError, match="would also delete run"):
        require_free(locate(tmp_path / "data"), overwrite=True)


def test_an_incomplete_stage_is_not_published(dataset, tmp_path):
    def write_all_but_one_file():
        with staged(locate(tmp_path / "data"), overwrite=False) as stage:
            shutil.copytree(dataset, stage.dataset.path)
            (stage.dataset / "train/part-00001.parquet").remove()

    with pytest.raises(UsageError, match="is missing"):
        write_all_but_one_file()
    assert list(tmp_path.iterdir()) == []


def test_a_second_prepare_leaves_the_first_ones_work_alone(dataset, tmp_path):
    with staged(locate(tmp_path / "data"), overwrite=False) as stage:
        shutil.copytree(dataset, stage.dataset.path)
        with pytest.raises(RunBusyError, match="Another prepare"), staged(locate(tmp_path / "data"), overwrite=False):
            pass
    assert (tmp_path / "data" / "_manifest.json").exists()


def test_a_dataset_that_a_loader_has_read_is_overwritten_without_a_trace(dataset, tmp_path):
    place = shutil.copytree(dataset, tmp_path / "data")
    for _ in range(2):
        next(iter(sds.Loader(place, 8)))
        with staged(locate(place), overwrite=True) as stage:
            shutil.copytree(dataset, stage.dataset.path)
        assert not (tmp_path / ".data.partial").exists()
