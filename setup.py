"""The metadata is in pyproject.toml. This adds conf/ and jobs/ to the package, so that a wheel has them."""

from setuptools import find_namespace_packages, find_packages, setup

SHIPPED = ("conf", "jobs")

setup(
    packages=[
        *find_packages(include=["sparkdl_sync*"]),
        "sparkdl_sync.report.templates",
        "sparkdl_sync.sample",
        *(
            f"sparkdl_sync.{name}"
            for name in find_namespace_packages(include=[f"{top}*" for top in SHIPPED], exclude=["*__pycache__"])
        ),
    ],
    package_dir={"sparkdl_sync": "sparkdl_sync"} | {f"sparkdl_sync.{top}": top for top in SHIPPED},
    package_data={
        "": ["*.yaml", "*.conf", "*.css", "*.h", "*.html", "*.svg", "*.properties", "*.sh", "*.gz", "*.txt", "py.typed"]
    },
)
