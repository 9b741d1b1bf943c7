"""Release 0.1.0 took a saved stage's relative path from the root of Hadoop's default file system."""

from sparkdl_sync.formats.migrations import stages
from sparkdl_sync.storage import locate


def test_a_stage_is_looked_for_from_the_root_only_if_its_path_is_relative_and_it_is_not_at_home(tmp_path, monkeypatch):
    monkeypatch.setattr(stages, "on_default_file_system", lambda path, _: locate(f"{tmp_path}{path}"))
    at_home = tmp_path / "user/ann/models/m/sparkdl-sync"
    assert stages.find(locate(at_home), "models/m") == locate(tmp_path / "models/m/sparkdl-sync")
    assert stages.find(locate(at_home), "hdfs:///user/ann/models/m") == locate(at_home)
    at_home.mkdir(parents=True)
    assert stages.find(locate(at_home), "models/m") == locate(at_home)
