from importlib import metadata

from sparkdl_sync.cluster.provision import environment


def installed(root, record, direct_url="{}"):
    folder = root / "tools-1.0.dist-info"
    folder.mkdir(parents=True)
    for name, text in {"METADATA": "Name: tools\n", "RECORD": f"{record},,\n", "direct_url.json": direct_url}.items():
        (folder / name).write_text(text)
    return metadata.Distribution.at(folder)


def test_a_copy_that_an_editable_install_hides_is_not_packed_in_its_place(tmp_path):
    editable = installed(tmp_path / "venv", "tools.pth", '{"dir_info": {"editable": true}}')
    older = installed(tmp_path / "system", "tools/__init__.py")
    assert set(environment._dropped_files([editable, older], [], [])) == {"tools.pth", "tools/__init__.py"}


def test_the_logs_that_spark_leaves_in_its_own_package_are_not_packed(tmp_path):
    for name in ("pyspark/work/app-1/0/stderr", "pyspark_extras/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert list(dict(environment._walk(tmp_path, environment._UNUSED_FILES))) == ["pyspark_extras/__init__.py"]
