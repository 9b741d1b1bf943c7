from sparkdl_sync.cluster.provision.memo import remembered, stamp


def test_an_answer_is_worked_out_again_only_when_its_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    file, reads = tmp_path / "file", []

    def ask():
        return remembered("texts", stamp(file), lambda: reads.append(file) or file.read_text())

    file.write_text("one")
    assert (ask(), ask(), len(reads)) == ("one", "one", 1)
    file.write_text("three")
    assert (ask(), len(reads)) == ("three", 2)


def test_a_cache_that_cannot_be_written_still_gives_the_answer(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert remembered("texts", 1, lambda: "answer") == "answer"
