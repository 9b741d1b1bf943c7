"""The command `inspect`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.arithmetic import ceil_div
from sparkdl_sync.cli import options
from sparkdl_sync.cli.output import labelled, print_result
from sparkdl_sync.config.schema import Data
from sparkdl_sync.console import count, one_line, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import Output, require_replaceable, write

_SHEET = Output("a sheet of samples", kind="sheet")
_CLASSES_SHOWN = 20
_NAME_WIDTH = 40
_COUNT_WIDTH = 11
_BAR_WIDTH = 20


def add_options(parser: ArgumentParser) -> None:
    options.add_json(parser)
    parser.add_argument("dataset", metavar="DATASET")
    parser.add_argument("--verify", action="store_true", help="read every file, and compare it with its checksum")
    parser.add_argument("--sheet", metavar="FILE.png", help="draw sample images with their labels")
    options.add_columns(parser)


def execute(arguments: Namespace) -> None:
    from sparkdl_sync.dataset.opening import open_dataset
    from sparkdl_sync.driver import inspection

    given = locate(arguments.dataset)
    sheet = _place_for_sheet(arguments.sheet, given) if arguments.sheet else None
    columns = Data(image_column=arguments.image_column, label_column=arguments.label_column)
    dataset, manifest = open_dataset(given, columns)
    facts = inspection.describe(dataset, manifest)
    if arguments.verify:
        facts["verified_files"] = inspection.verify(dataset, manifest)
    if sheet:
        from sparkdl_sync.dataset.sheet import draw_sheet

        kind = "PNG" if arguments.sheet.lower().endswith("png") else "JPEG"
        write(sheet, _SHEET, draw_sheet(dataset, manifest, kind), private=True)
        say(f"Drew {locate(arguments.sheet)}")
    heading = f"{given}: {count(len(facts['classes']), 'class', 'classes')}, {facts['bytes'] / 1e6:,.1f} MB"
    lines = [heading, "", *_class_table(facts), "", *_notes(facts)]
    print_result(arguments, facts, "\n".join(map(one_line, lines)))


def _place_for_sheet(name: str, dataset: Location) -> Location:
    if not name.lower().endswith((".png", ".jpg", ".jpeg")):
        raise UsageError(f"--sheet {name} is not a picture's name. Give a .png or .jpg file.")
    place = require_replaceable(locate(name), _SHEET, inputs=[dataset])
    place.parent.require_writable()
    return place


def _class_table(facts: Mapping[str, Any]) -> list[str]:
    """Tabulate each class's rows by split. Of many classes, only the largest and the smallest are shown."""
    splits = facts["class_rows"]
    largest = max(splits["train"], default=1)
    rows = []
    for index, (key, name) in enumerate(zip(facts["classes"], facts["class_names"], strict=True)):
        label = key if key == name else f"{key} {name}"[:_NAME_WIDTH]
        counts = [f"{split[index]:,}" for split in splits.values()]
        bar = "#" * ceil_div(_BAR_WIDTH * splits["train"][index], largest)
        rows.append((one_line(label), counts, bar))
    if len(rows) > _CLASSES_SHOWN:
        ranked = [rows[index] for index in sorted(range(len(rows)), key=lambda index: -splits["train"][index])]
        half = _CLASSES_SHOWN // 2
        rows = [*ranked[:half], (f"({len(rows) - _CLASSES_SHOWN:,} more)", [], ""), *ranked[-half:]]
    totals = [f"{split['rows']:,}" for split in facts["splits"].values()]
    rows = [("class", list(splits), ""), *rows, ("all", totals, "")]
    width = max(len(label) for label, _, _ in rows)
    lines = []
    for label, counts, bar in rows:
        columns = "".join(cell.rjust(_COUNT_WIDTH) for cell in counts)
        lines.append(f"{label.ljust(width)}{columns}  {bar}".rstrip())
    return lines


def _notes(facts: Mapping[str, Any]) -> list[str]:
    trained = facts["class_rows"]["train"]
    class_sizes = " to ".join(f"{size:,}" for size in sorted({min(trained, default=0), max(trained, default=0)}))
    sides = facts["shorter_side"]
    scaled = f"; the longer is at most {facts['max_side']}" if facts["max_side"] else ""
    notes = {
        "source": facts["source"],
        "balance": f"{class_sizes} training images in a class",
        "sizes": f"the shorter side is {sides['least']} to {sides['most']} pixels, median {sides['median']}{scaled}",
        "EXIF": "orientation is applied" if facts["exif_orientation"] else "orientation is ignored",
    }
    if not sides["most"]:
        notes = {"source": facts["source"]}
    if facts["version"] > 1:
        notes["version"] = facts["version"]
    if facts["duplicates"]:
        notes["twins"] = f"{facts['duplicates']:,} in both train and val; see _duplicates.jsonl"
    if "verified_files" in facts:
        notes["verified"] = f"{count(facts['verified_files'], 'file')}, all intact"
    if facts["skipped"]:
        notes["skipped"] = f"{count(facts['skipped'], 'unreadable image')}; see _skipped.jsonl"
    return labelled(notes) + [f"  {image['id']}: {image['reason']}" for image in facts["first_skipped"]]
