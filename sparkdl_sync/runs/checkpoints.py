"""A checkpoint is a file of tensors from each writer, and a JSON marker, which is written last."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sparkdl_sync.errors import UsageError, WorkerLostError
from sparkdl_sync.formats.migrations import checkpoints as markers
from sparkdl_sync.storage import Location
from sparkdl_sync.storage.filesystem import Info, completed_name
from sparkdl_sync.storage.receipts import LARGE_BYTES

_FILE = re.compile(r"step-(?P<step>\d{9}|[1-9]\d{9,})\.(?P<extension>json|(part-\d+\.)?safetensors)")
_FROZEN = re.compile(r"frozen-[0-9a-f]{16}\.safetensors")
_FILES_CHECKED_AT_ONCE = 8


def is_own(name: str) -> bool:
    """Tell whether we write a file of this name in a folder of checkpoints."""
    return bool(_FILE.fullmatch(name) or _FROZEN.fullmatch(name))


@functools.lru_cache(1024)
def _digest_once(file: Location, info: Info) -> str:
    """A command looks for its checkpoint several times. A worker checks each file again as it reads it."""
    return file.sha256()


@dataclass(frozen=True)
class Tensors:
    """A file of tensors, and the digest that it must have."""

    file: Location
    sha256: str

    def is_whole(self) -> bool:
        """Tell whether the file is there and undamaged."""
        if (info := self.file.info()) is None:
            return False
        return (_digest_once(self.file, info) if info.size > LARGE_BYTES else self.file.sha256()) == self.sha256

    @property
    def size(self) -> int:
        info = self.file.info()
        return info.size if info else 0

    def read(self) -> bytes:
        """Read a file that was found whole."""
        data = self.file.read()
        self._compare(hashlib.sha256(data).hexdigest())
        return data

    def check(self) -> None:
        """Raise unless a file that was found whole still is."""
        self._compare(self.file.sha256())

    def _compare(self, digest: str) -> None:
        if digest != self.sha256:
            raise WorkerLostError(f"{self.file} was damaged after the driver had checked it.", crashed=True)


@dataclass(frozen=True)
class Checkpoint:
    step: int
    tensors: Sequence[Tensors]
    values: dict[str, Any]
    frozen: Sequence[Tensors] = ()  # the parameters that all of a run's checkpoints share

    @property
    def growth(self) -> list[list[int]]:
        return list(self.values["growth"])


@dataclass(frozen=True)
class Checkpoints:
    folder: Location

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint's marker, in order."""
        matches = (_FILE.fullmatch(file.name) for file in self.folder.list() if not file.is_dir)
        return sorted(int(match["step"]) for match in matches if match and match["extension"] == "json")

    def tensors_file(self, step: int, part: int = 0) -> Location:
        return self._file(step, f"part-{part}.safetensors" if part else "safetensors")

    def write_frozen(self, make: Callable[[], Iterable[bytes]]) -> str:
        """Write parameters that checkpoints leave out, and give the digest by which those name them."""
        digest = hashlib.sha256()
        for piece in make():
            digest.update(piece)
        return self._frozen(digest.hexdigest()).file.write_pieces(make)

    def files_with(self, tensors: Location) -> list[Location]:
        """Give all the files of the checkpoint that a file belongs to, or else that file."""
        match = _FILE.fullmatch(tensors.name)
        has_marker = match and int(match["step"]) in self.steps()
        marker = self._marker(int(match["step"])) if match and has_marker else None
        return [each.file for files in self._listed(marker) for each in files] if marker else [tensors]

    def commit(
        self, step: int, digests: Sequence[str], values: dict[str, Any], keep: int, frozen: Sequence[str] = ()
    ) -> int | None:
        """Mark a checkpoint as written, keep only the newest `keep` and the best, and give the best one's step."""
        marker = {"format_version": markers.VERSION, "step": step, "values": values}
        marker |= {"tensors": list(digests), "frozen": list(frozen)}
        self._file(step, "json").write_json(marker | {"marker_sha256": _seal(marker)})
        # Later steps can only be damaged ones that a resume passed over; they must not crowd out good ones.
        steps = [known for known in self.steps() if known <= step]
        scores = {known: score for known in steps if (score := self._score(known))}
        best = max(scores, key=lambda known: scores[known], default=None)
        self._prune(step, kept={best, *steps[-keep:]}, frozen=frozen)
        return best

    def _prune(self, newest: int, kept: set[int | None], frozen: Sequence[str]) -> None:
        """Delete the other checkpoints up to a step, and writes that were cut short. A user's files stay."""
        # Sorted names put a marker before its tensors, so no marker outlives them.
        for file in self.folder.list():
            is_in_use = file.name in (self._frozen(digest).file.name for digest in frozen)
            if _FROZEN.fullmatch(completed_name(file.name)) and not file.is_dir and not is_in_use:
                (self.folder / file.name).remove()
            match = _FILE.fullmatch(completed_name(file.name))
            if match is None or file.is_dir or int(match["step"]) > newest:
                continue
            is_partial = file.name != match[0]
            if is_partial or int(match["step"]) not in kept:
                (self.folder / file.name).remove()

    def newest(self, warn: Callable[[str], None]) -> Checkpoint | None:
        """Find the newest checkpoint that is whole. A storage error raises: it is never taken for damage."""
        for step in reversed(self.steps()):
            checkpoint = self._verified(step)
            if checkpoint is not None:
                return checkpoint
            warn(f"The checkpoint of step {step} in {self.folder} is damaged, and is passed over.")
        return None

    def _verified(self, step: int) -> Checkpoint | None:
        marker = self._marker(step)
        if marker is None:
            return None
        tensors, frozen = self._listed(marker)
        with ThreadPoolExecutor(_FILES_CHECKED_AT_ONCE) as pool:
            if not all(pool.map(Tensors.is_whole, [*tensors, *frozen])):
                return None
        return Checkpoint(step, tensors, markers.values_of(marker, tensors[0].file), frozen)

    def _listed(self, marker: dict[str, Any]) -> tuple[list[Tensors], list[Tensors]]:
        parts = [Tensors(self.tensors_file(marker["step"], part), each) for part, each in enumerate(marker["tensors"])]
        return parts, list(map(self._frozen, marker["frozen"]))

    def _frozen(self, digest: str) -> Tensors:
        return Tensors(self.folder / f"frozen-{digest[:16]}.safetensors", digest)

    def _marker(self, step: int) -> dict[str, Any] | None:
        try:
            marker = self._file(step, "json").read_json()
        except UsageError:
            return None
        if marker.pop("marker_sha256", None) != _seal(marker):
            return None
        return markers.read(self._file(step, "json"))

    def _score(self, step: int) -> list[float] | None:
        values = (self._marker(step) or {}).get("values", {})
        return values["score"] if values.get("validated_step") == step else None

    def _file(self, step: int, extension: str) -> Location:
        return self.folder / f"step-{step:09d}.{extension}"


def _seal(marker: dict[str, Any]) -> str:
    """Every format version must compute this alike, so that a later version is told from damage."""
    return hashlib.sha256(json.dumps(marker, sort_keys=True).encode()).hexdigest()
