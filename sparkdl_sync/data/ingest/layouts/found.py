"""What a layout makes of a source, and the rules for splits and classes that layouts share."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sparkdl_sync.data.ingest.index.file import File
from sparkdl_sync.data.ingest.index.tree import Tree
from sparkdl_sync.errors import UsageError

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
WORDNET_ID = re.compile(r"n\d{8}")
MAX_CLASSES = 200_000


@dataclass(frozen=True)
class Hints:
    """What the user has said, to settle what a source leaves open."""

    layout: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    image_root: str | None = None


@dataclass
class Found:
    description: str
    splits: dict[str, list[File]]  # a file without a label has a fault
    classes: Sequence[str] | None = None  # if their order is not the sorted one
    names: Mapping[str, str] = field(default_factory=dict)  # for people, where a class is an id
    exif_orientation: bool = True
    empty: Sequence[str] = ()  # class folders with no image

    def labels(self) -> set[str]:
        return {file.label for files in self.splits.values() for file in files if file.label is not None}


def split_in(path: str) -> str | None:
    """The split that a file's name mentions, or else its nearest folder's that does."""
    for part in reversed(path.lower().split("/")):
        named = {SPLIT_NAMES[word] for word in re.findall(r"t10k|[a-z]+", part) if word in SPLIT_NAMES}
        if len(named) == 1:
            return named.pop()
    return None


def by_split(files: Iterable[tuple[str | None, File]]) -> dict[str, list[File]]:
    """What names no split trains. A split with no label at all, as test splits often are, is left out."""
    splits: dict[str, list[File]] = {}
    for split, file in files:
        unlabelled = file.label is None and not file.fault
        splits.setdefault(split or "train", []).append(file._replace(fault="it has no label") if unlabelled else file)
    return {name: files for name, files in splits.items() if any(file.label is not None for file in files)}


def split_of_row(value: object) -> str | None:
    if value is None:
        return None
    if (name := str(value).strip().lower()) not in SPLIT_NAMES:
        raise UsageError(f"The split column has the value '{name[:40]}'. Use train, val or test, or rename the column.")
    return SPLIT_NAMES[name]


def class_order(labels: set[str], names: Mapping[int, str], where: object = "") -> dict[str, str]:
    """Each label's class, in the order of the indices. Numbers keep their values, and other labels are sorted."""
    if not labels or not all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels):
        return {label: label for label in sorted(labels)}
    numbers = sorted(map(int, labels))
    if names:
        if missing := [number for number in numbers if number not in names]:
            raise UsageError(
                f"{where} names {len(names)} classes, and none for the label {missing[0]}. "
                "Write one name on each line, starting with label 0."
            )
        return {str(number): names[number] for number in sorted(names)}
    # Numbers that are far apart are ids, not indices.
    dense = numbers[0] >= 0 and numbers[-1] < max(1000, 2 * len(numbers))
    return {str(number): str(number) for number in (range(numbers[-1] + 1) if dense else numbers)}


def numbered(found: Found, names: Mapping[int, str], where: object = "") -> Found:
    """For a layout whose labels may be numbers. `names` names those."""
    words = {n: name.split(None, 1) for n, name in names.items() if WORDNET_ID.fullmatch(name.split(None, 1)[0])}
    found.names = {parts[0]: parts[-1] for parts in words.values()}
    order = class_order(found.labels(), distinct({**names, **{n: parts[0] for n, parts in words.items()}}), where)
    found.classes = list(order.values())
    if any(label != name for label, name in order.items()):
        for files in found.splits.values():
            files[:] = [file._replace(label=file.label and order[file.label]) for file in files]
    return found


def distinct(names: Mapping[int, str]) -> dict[int, str]:
    """ImageNet has two classes called crane."""
    first = {name: number for number, name in reversed(list(names.items()))}
    return {number: name if first[name] == number else f"{name} ({number})" for number, name in names.items()}


def numbered_by_file(found: Found, tree: Tree, *more: str) -> Found:
    """With the names in a file such as classes.txt, if the source has one."""
    files = tree.named(*more, "classes.txt", "classnames.txt", "synset_words.txt", "synsets.txt")
    if not files:
        return numbered(found, {})
    lines = [line.strip() for line in tree.text(files[0]).splitlines() if line.strip()]
    pairs = [re.fullmatch(r"([0-9]+)[\s,;:]+(\S.*)", line) for line in lines]
    given = {int(pair[1]): pair[2] for pair in pairs if pair}
    is_table = sorted(given) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
    return numbered(found, given if is_table else dict(enumerate(lines)), files[0].path)


def wrapper(paths: Sequence[str]) -> str:
    """The folders that hold all the paths, such as the one at the top of a zip file, with a final slash."""
    shared = posixpath.commonprefix([min(paths), max(paths)])
    return shared[: shared.rfind("/") + 1]
