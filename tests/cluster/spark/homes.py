def empty_spark(folder, version):
    """Make what looks like a SPARK_HOME of this version."""
    for name in ("bin/spark-submit", f"jars/spark-core_2.12-{version}.jar"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).touch()
    return folder
