"""The steps of `prepare` after a source is recognised. A mapper says where the heavy ones run."""

from __future__ import annotations

import contextlib
import functools
import json
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from sparkdl_sync.console import count, say, some
from sparkdl_sync.data.dataset.manifest import DUPLICATES, SKIPPED, Manifest
from sparkdl_sync.data.dataset.petastorm_metadata import common_metadata
from sparkdl_sync.data.images.encode import Storing
from sparkdl_sync.data.ingest import assemble
from sparkdl_sync.data.ingest.index.tree import Mapper, Tree
from sparkdl_sync.data.ingest.layouts.found import MAX_CLASSES, Found
from sparkdl_sync.data.ingest.staging import Stage
from sparkdl_sync.data.ingest.writer import Shard, Writer, Written, is_mostly_grey
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location

_GREY_SAMPLE = 31
_EXAMPLES = 10
Shape = tuple[int | None, ...]
# Given a split's folder and its images' shape, a block after which the folder has Petastorm's metadata.
Materializer = Callable[[Location, Shape], AbstractContextManager[object]]


@dataclass(frozen=True)
class Options:
    seed: int = 0
    val_fraction: float = 0.1
    max_skipped: float | None = None
    max_side: int | None = None
    exif_orientation: bool | None = None
    check: bool = True  # Only a benchmark turns this off, to show what the check costs.


def write_dataset(
    tree: Tree, found: Found, stage: Stage, options: Options, mapper: Mapper, materializer: Materializer | None = None
) -> Manifest:
    classes = found.classes or sorted(found.labels())
    _report_source(tree, found, classes)
    splits = {name: assemble.shuffled(files, options.seed) for name, files in found.splits.items()}
    if not splits.get("val") and "test" in splits:
        say("There is no validation split, so the test split validates.")
        splits["val"] = splits.pop("test")
    elif not splits.get("val"):
        say(f"There is no validation split, so {options.val_fraction * 100:g}% of each class is held out.")
        splits |= assemble.hold_out(splits["train"], options.val_fraction, options.seed)
    splits = {name: splits[name] for name in ("train", "val", "test") if name in splits}
    sample = [splits["train"][:_GREY_SAMPLE]]
    (is_grey,) = mapper("Sampling", "parts", functools.partial(is_mostly_grey, tree.root), sample, lambda _: 1)
    upright = found.exif_orientation if options.exif_orientation is None else options.exif_orientation
    writer = Writer(
        tree.root, stage.work / "plan", stage.dataset, Storing(upright, options.max_side, is_grey, options.check)
    )
    shape = (None, None) if is_grey else (None, None, 3)
    with contextlib.ExitStack() as blocks:
        if materializer:
            for name in splits:
                blocks.enter_context(materializer(stage.dataset / name, shape))
        written = _write(assemble.write_plan(writer.plan, splits, classes, writer.storing, tree.root), writer, mapper)
        skipped = _skipped(written, sum(map(len, splits.values())), options.max_skipped)
        twins = assemble.duplicates(splits, written)
        manifest = assemble.build_manifest(written, found, classes, writer.storing, options.seed, len(twins))
        _clear_others(stage.dataset, manifest)
    for name, split in () if materializer else manifest.splits.items():
        (stage.dataset / name / "_common_metadata").write(common_metadata(split, shape))
    _write_lines(stage.dataset / SKIPPED, ({"id": name, "reason": reason} for name, reason in skipped))
    _write_lines(stage.dataset / DUPLICATES, ({"val": val, "train": train} for val, train in twins))
    manifest.write(stage.dataset)
    _report_rows(manifest, written, skipped, twins)
    return manifest


def _write(planned: Sequence[Shard], writer: Writer, mapper: Mapper) -> list[Written]:
    with ThreadPoolExecutor(16) as pool:
        written = dict(zip(planned, pool.map(writer.earlier, planned), strict=True))
    left = [shard for shard in planned if written[shard] is None]
    if len(left) < len(planned):
        say(f"Resuming: {len(planned) - len(left):,} of {count(len(planned), 'file')} are written already.")
    if left:
        written |= zip(left, mapper("Writing", "images", writer, left, lambda shard: shard.rows), strict=True)
    return [shard for shard in written.values() if shard is not None]


def _skipped(written: Sequence[Written], images: int, max_skipped: float | None) -> list[tuple[str, str]]:
    skipped = sorted(pair for shard in written for pair in shard.skipped)
    if len(skipped) > (allowed := assemble.allowed_skips(images, max_skipped)):
        raise UsageError(
            f"{len(skipped):,} of {count(images, 'image')} cannot be read, and {allowed:,} may be skipped:"
            f"{_examples(skipped)}\nRepair or remove them, or allow more with --max-skipped. Nothing was written."
        )
    return skipped


def _clear_others(dataset: Location, manifest: Manifest) -> None:
    """An interrupted `prepare` of another source, or a killed task, may have left files."""
    for entry in dataset.list():
        if entry.name not in manifest.splits:
            (dataset / entry.name).remove()
            continue
        wanted = {file.name for file in manifest.splits[entry.name].files}
        for file in (dataset / entry.name).list():
            if file.name not in wanted:
                (dataset / entry.name / file.name).remove()


def _write_lines(file: Location, records: Iterable[dict[str, str]]) -> None:
    if text := "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records):
        file.write(text.encode())


def _report_source(tree: Tree, found: Found, classes: Sequence[str]) -> None:
    sizes = ", ".join(
        f"{len(files):,} {name}"
        for name, files in sorted(found.splits.items(), key=lambda pair: pair[0] != "train")
        if files
    )
    say(f"Found {found.description}: {sizes or 'no'} images in {count(len(classes), 'class', 'classes')}.")
    if not found.splits.get("train"):
        raise UsageError("The source has no labelled training images. Give one that includes its training split.")
    if len(classes) > MAX_CLASSES:
        raise UsageError(f"There are {len(classes):,} classes, and the limit is {MAX_CLASSES:,}. Check --label-column.")
    used = tree.consulted.union(file.path for files in found.splits.values() for file in files)
    unused = [file for file in tree.files if file.path not in used and not file.path.endswith("/")]
    if images := [file.path for file in unused if file.is_image]:
        say(f"Left out {count(len(images), 'image')} with no label: {some(images)}.")
    if others := [file.path for file in unused if not file.is_image]:
        say(f"Left out {count(len(others), 'other file')}: {some(others)}.")
    if found.empty:
        say(f"Warning: {count(len(found.empty), 'class folder is', 'class folders are')} empty: {some(found.empty)}.")
    spellings: dict[str, str] = {}
    if alike := [f"'{first}' and '{n}'" for n in classes if (first := spellings.setdefault(_loosely(n), n)) != n]:
        say(f"Warning: these are separate classes, though they are spelt almost alike: {some(alike)}.")


def _report_rows(
    manifest: Manifest, written: Sequence[Written], skipped: Sequence[tuple[str, str]], twins: Sequence[tuple[str, str]]
) -> None:
    if converted := sum(shard.converted for shard in written):
        how = (
            "scaled down, or as plain RGB" if manifest.max_side else "as plain RGB in PNG, so that Petastorm reads them"
        )
        say(f"Stored {count(converted, 'image')} {how}.")
    if skipped:
        say(f"Skipped {count(len(skipped), 'unreadable image')}, listed in {SKIPPED}:{_examples(skipped)}")
    if twins:
        say(
            f"Warning: {count(len(twins), 'validation image is', 'validation images are')} identical to a training "
            f"image, which flatters the accuracy. {DUPLICATES} lists them; the first is {' and '.join(twins[0])}."
        )
    rows = zip(manifest.classes, manifest.splits["train"].class_rows, strict=True)
    if untrained := [name for name, number in rows if not number]:
        say(f"Warning: no training images for {count(len(untrained), 'class', 'classes')}: {some(untrained)}.")
    if len(manifest.classes) == 1:
        say(f"Warning: the only class is {manifest.classes[0]}.")


def _loosely(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().strip(" .,;").split())


def _examples(skipped: Sequence[tuple[str, str]]) -> str:
    lines = [f"\n  {name}: {reason}" for name, reason in skipped[:_EXAMPLES]]
    return "".join(lines) + (f"\n  and {len(skipped) - len(lines):,} more" if len(skipped) > len(lines) else "")
