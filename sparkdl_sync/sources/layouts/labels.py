"""What a layout makes of a source, and the rules for splits and classes that layouts share."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from sparkdl_sync.columns.spelling import loose
from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree

# A run of letters in lower case, in capitals, or in camel case.
_WORD = re.compile(r"[A-Z]+|[a-z]*(?:[A-Z][a-z]+)?(?:[A-Z][a-z]{2,})*")
SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing", "t10k"], "test"),
}
# A partition such as split=val is a split only if its column's name has one of these words.
_SPLIT_COLUMNS = {"split", "set", "subset", "dataset", "fold", "partition", "phase", "stage", "mode", "type", "usage"}
WORDNET_ID = re.compile(r"n\d{8}")


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each label that differs from a commoner one only in case or spaces to that one."""
    are_codes = _are_codes(counts)
    groups = defaultdict(list)
    for label in sorted(counts, key=lambda label: (-counts[label], label != label.strip(), label)):
        # Case tells codes apart, and the letters of a dataset of handwriting.
        keeps_case = are_codes or len(label.strip()) == 1
        groups[label.strip() if keeps_case else loose(label), keeps_case].append(label)
    return {label: usual for usual, *others in groups.values() for label in others}


def _are_codes(labels: Collection[str]) -> bool:
    """Tell whether many labels change case where no word does, as base64 ids do."""
    odd = sum(not all(map(_WORD.fullmatch, re.findall("[A-Za-z]+", label))) for label in labels)
    return 3 * odd > len(labels)


@dataclass(frozen=True)
class Hints:
    """What the user has said, to settle what a source leaves open."""

    layout: str | None = None
    image_column: str | None = None
    label_column: str | None = None
    image_root: str | None = None


@dataclass
class Labelled:
    """A source's labelled images, by split."""

    description: str
    splits: dict[str, list[File]]  # a file without a label has a fault
    classes: Sequence[str] | None = None  # if their order is not the sorted one
    names: dict[str, str] = field(default_factory=dict)  # for people, where a class is an id
    exif_orientation: bool = True
    empty: Sequence[str] = ()  # class folders with no image
    respelt: Mapping[str, str] = field(default_factory=dict)  # labels that were other spellings of a class
    other_columns: Sequence[str] = ()  # the names of the cells in each file's `others`

    def files(self) -> list[File]:
        """Give the images of all the splits."""
        return [file for files in self.splits.values() for file in files]

    def labels(self) -> Counter[str]:
        """Count the images that have each label."""
        return Counter(file.label for file in self.files() if file.label is not None)

    def relabel(self, changes: Mapping[str, str]) -> None:
        """Put other labels in the place of some."""
        if any(old != new for old, new in changes.items()):
            for files in self.splits.values():
                files[:] = [file._replace(label=file.label and changes.get(file.label, file.label)) for file in files]


def with_usual_spellings(found: Labelled) -> Labelled:
    """Make one class of labels that differ only in case or spaces."""
    found.respelt = usual_spellings(found.labels())
    found.relabel(found.respelt)
    return found


def split_in(path: str, label_column: str = "") -> str | None:
    """Give the split that a file's name mentions, or else that of the nearest folder which mentions one."""
    for part in reversed(path.lower().split("/")):
        column, is_partition, _ = part.partition("=")
        is_about_splits = column != label_column.lower() and _SPLIT_COLUMNS & set(re.findall("[a-z]+", column))
        if is_partition and not is_about_splits:
            continue
        named = {SPLIT_NAMES[word] for word in re.findall(r"t10k|[a-z]+", part) if word in SPLIT_NAMES}
        if len(named) == 1:
            return named.pop()
    return None


def by_split(files: Iterable[tuple[str | None, File]]) -> dict[str, list[File]]:
    """Group files by split. Those with none train, and a split without any label is left out."""
    splits: dict[str, list[File]] = {}
    for split, file in files:
        unlabelled = file.label is None and not file.fault
        splits.setdefault(split or "train", []).append(file._replace(fault="it has no label") if unlabelled else file)
    return {name: files for name, files in splits.items() if any(file.label is not None for file in files)}


def split_of_row(value: object) -> str | None:
    """Read a cell of a split column."""
    if value is None:
        return None
    if (name := str(value).strip().lower()) not in SPLIT_NAMES:
        raise UsageError(f"The split column has the value '{name[:40]}'. Use train, val or test, or rename the column.")
    return SPLIT_NAMES[name]


def class_order(labels: Collection[str], names: Mapping[int, str], where: object = "") -> dict[str, str]:
    """Map each label to its class, in the order of the indices. Numbers keep their values, and words are sorted."""
    if not labels or not all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in labels):
        return {label: label for label in sorted(labels)}
    numbers = sorted(map(int, labels))
    if names := _distinct(names):
        if missing := [number for number in numbers if number not in names]:
            raise UsageError(
                f"{where} names {len(names)} classes, and none for the label {missing[0]}. "
                "Write one name on each line, starting with label 0."
            )
        return {str(number): names[number] for number in sorted(names)}
    # Numbers that are far apart are ids, not indices.
    dense = numbers[0] >= 0 and numbers[-1] < max(1000, 2 * len(numbers))
    return {str(number): str(number) for number in (range(numbers[-1] + 1) if dense else numbers)}


def numbered(found: Labelled, names: Mapping[int, str], where: object = "") -> Labelled:
    """Order the classes of a layout whose labels may be numbers. `names` names those numbers."""
    found = with_usual_spellings(found)
    classes = dict(names)
    for number, name in names.items():
        # A line such as "n01440764 tench" gives a class and its readable name.
        words = name.split(None, 1)
        if WORDNET_ID.fullmatch(words[0]):
            classes[number] = words[0]
            found.names[words[0]] = words[-1]
    order = class_order(found.labels(), classes, where)
    found.classes = list(order.values())
    found.relabel(order)
    return found


def _distinct(names: Mapping[int, str]) -> dict[int, str]:
    """Add its number to a name that an earlier class has. ImageNet has two classes called crane."""
    first = {name: number for number, name in reversed(list(names.items()))}
    return {number: name if first[name] == number else f"{name} ({number})" for number, name in names.items()}


def numbered_by_file(found: Labelled, tree: Tree, *more: str) -> Labelled:
    """Do as `numbered`, with the names in a file such as classes.txt if the source has one."""
    files = tree.named(*more, "classes.txt", "classnames.txt", "synset_words.txt", "synsets.txt")
    if not files:
        return numbered(found, {})
    lines = [line.strip() for line in tree.text(files[0]).splitlines() if line.strip()]
    pairs = [re.fullmatch(r"([0-9]+)[\s,;:]+(\S.*)", line) for line in lines]
    given = {int(pair[1]): pair[2] for pair in pairs if pair}
    is_table = sorted(given) in (list(range(len(lines))), list(range(1, len(lines) + 1)))
    return numbered(found, given if is_table else dict(enumerate(lines)), files[0].path)
