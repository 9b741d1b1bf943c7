"""A user's script with the modules beside it, which is read on the driver and run in each worker."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import io
import os
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

_MOST_MODULES = 2000
_MOST_BYTES = 32 * 2**20
_DEEPEST = 12
_OF_SETTINGS = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


@dataclass(frozen=True)
class Script:
    location: Location
    words: Sequence[str]
    files: Mapping[str, bytes] = field(repr=False)  # by their paths from the script's folder

    @classmethod
    def read(cls, location: Location, words: Sequence[object]) -> Script:
        """Read a script, and refuse one that Python could not compile."""
        if not location.exists() or location.is_dir():
            raise UsageError(f"There is no script {location}.{location.suggestion()}")
        files = {location.name: location.read()}
        try:
            compile(files[location.name], str(location), "exec")
        except (SyntaxError, ValueError) as error:
            raise UsageError(f"{location} is not valid Python: {error}") from None
        size = 0
        for path, module_size in _modules_in(location.parent, ""):
            size += module_size
            if len(files) > _MOST_MODULES or size > _MOST_BYTES:
                raise UsageError(
                    f"The Python files beside {location} go to every worker, and there are over {_MOST_MODULES:,} or "
                    f"{_MOST_BYTES // 2**20} MB of them. Move the script into a folder with only what it imports."
                )
            files[path] = (location.parent / path).read()
        return cls(location, list(map(str, words)), files)

    @property
    def digest(self) -> str:
        """Stands for the code, the arguments and the files of settings that those name. Any may hold secrets."""
        named = (Path(word.rpartition("=")[2]) for word in self.words if word.endswith(_OF_SETTINGS))
        settings = [file.read_bytes() for file in named if os.path.isfile(file) and file.stat().st_size < _MOST_BYTES]
        content = (self.location.name, list(self.words), sorted(self.files.items()), settings)
        return hashlib.sha256(ascii(content).encode()).hexdigest()

    @property
    def is_for_torchrun(self) -> bool:
        """Whether it joins a group of torch's, and knows nothing of Horovod."""
        code = b"".join(self.files.values())
        return b"init_process_group" in code and b"horovod" not in code

    def copy_to(self, folder: Location) -> Location:
        """Write the files, and give the script's place among them."""
        for path, content in self.files.items():
            (folder / path).write(content)
        return folder / self.location.name

    def __call__(self) -> None:
        """Run it as Python would from the command line."""
        with tempfile.TemporaryDirectory(prefix="sparkdl-sync-script-") as folder:
            for path, content in self.files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(content)
            # Where the worker sees the original, the script finds any other files beside it.
            is_seen = self.location.is_local and self.location.exists()
            file = self.location.path if is_seen else os.path.join(folder, self.location.name)
            sys.path[:0] = [os.path.dirname(file), folder] if is_seen else [folder]
            self._run_as(file)

    def _run_as(self, file: str) -> None:
        sys.argv = [file, *self.words]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        main.__file__ = file
        try:
            exec(compile(self.files[self.location.name], file, "exec"), vars(main))
        except SystemExit as stop:
            if stop.code:
                raise
        # A worker exits without Python's own shutdown, which would flush the files that are still open.
        for each in gc.get_objects():
            if issubclass(type(each), _BUFFERED):
                with contextlib.suppress(ValueError):  # It is closed.
                    each.flush()


def _modules_in(folder: Location, inner: str) -> Iterator[tuple[str, int]]:
    """Yield the path and size of each module in a folder, and in those below it that could be imported."""
    try:
        entries = (folder / inner if inner else folder).list()
    except PermissionError:
        return
    modules = [entry for entry in entries if entry.name.endswith(".py") and not entry.is_dir]
    yield from ((inner + module.name, module.size) for module in modules)
    # A folder of data has no modules, and is not searched. One that only holds packages, such as src, has few entries.
    is_environment = any(entry.name in ("pyvenv.cfg", "conda-meta") for entry in entries)
    may_hold_packages = modules or (inner.count("/") < 2 and len(entries) < 50)
    if may_hold_packages and not is_environment and inner.count("/") < _DEEPEST:
        for entry in entries:
            if entry.is_dir and entry.name.isidentifier() and entry.name != "__pycache__":
                yield from _modules_in(folder, f"{inner}{entry.name}/")
