"""`prepare` and `inspect`."""

from __future__ import annotations

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from sparkdl_sync.console import count, one_line, say
from sparkdl_sync.errors import UsageError
from sparkdl_sync.storage import Location, locate
from sparkdl_sync.storage.replacing import require_replaceable

_CLASSES_SHOWN = 20
_NAME_WIDTH = 40
_BAR_WIDTH = 20
_PASSED_ON = (
    "seed val_fraction max_skipped max_side layout image_column label_column image_root writer overwrite master"
)


def prepare(arguments: Namespace) -> None:
    from sparkdl_sync.api import datasets
    from sparkdl_sync.data.dataset.opening import open_dataset
    from sparkdl_sync.driver import inspection

    options = {name: getattr(arguments, name) for name in _PASSED_ON.split()}
    upright = None if arguments.exif is None else arguments.exif == "apply"
    dataset = datasets.prepare(arguments.source, arguments.dataset, exif_orientation=upright, **options)
    if arguments.json:
        print(json.dumps(inspection.describe(*open_dataset(locate(dataset)))))


def check_prepare(arguments: Namespace) -> None:
    from sparkdl_sync.data.ingest.layouts.found import Hints
    from sparkdl_sync.data.ingest.preparation import Options
    from sparkdl_sync.driver.preparation import check_prepare

    options = Options(arguments.seed, arguments.val_fraction, arguments.max_skipped, arguments.max_side)
    hints = Hints(arguments.layout, image_root=arguments.image_root)
    check_prepare(
        locate(arguments.source),
        locate(arguments.dataset),
        options,
        hints,
        arguments.writer,
        overwrite=arguments.overwrite,
    )


def inspect(arguments: Namespace) -> None:
    from sparkdl_sync.config.schema import Data
    from sparkdl_sync.data.dataset.opening import open_dataset
    from sparkdl_sync.driver import inspection

    if arguments.sheet and not arguments.sheet.lower().endswith((".png", ".jpg", ".jpeg")):
        raise UsageError(f"--sheet {arguments.sheet} is not a picture's name. Give a .png or .jpg file.")
    sheet = _place_for_sheet(arguments) if arguments.sheet else None
    columns = Data(image_column=arguments.image_column, label_column=arguments.label_column)
    dataset, manifest = open_dataset(locate(arguments.dataset), columns)
    facts = inspection.describe(dataset, manifest)
    if arguments.verify:
        facts["verified_files"] = inspection.verify(dataset, manifest)
    if sheet:
        from sparkdl_sync.data.dataset.sheet import draw_sheet

        sheet.write(draw_sheet(dataset, manifest, "PNG" if arguments.sheet.lower().endswith("png") else "JPEG"))
        say(f"Drew {locate(arguments.sheet)}")
    size = f"{count(len(facts['classes']), 'class', 'classes')}, {facts['bytes'] / 1e6:,.1f} MB"
    lines = [f"{locate(arguments.dataset)}: {size}", "", *_table(facts), "", *_notes(facts)]
    print(json.dumps(facts) if arguments.json else "\n".join(map(one_line, lines)))


def _place_for_sheet(arguments: Namespace) -> Location:
    from sparkdl_sync.data.dataset.sheet import SHEET

    place = require_replaceable(locate(arguments.sheet), SHEET, inputs=[locate(arguments.dataset)])
    place.parent.require_writable()
    return place


def _table(facts: Mapping[str, Any]) -> list[str]:
    """With many classes, the largest and the smallest."""
    rows = facts["class_rows"]
    trained = facts["class_rows"]["train"]
    names = [
        one_line(key if key == name else f"{key} {name}"[:_NAME_WIDTH])
        for key, name in zip(facts["classes"], facts["class_names"], strict=True)
    ]
    shown: list[int | None] = list(range(len(names)))
    if len(names) > _CLASSES_SHOWN:
        ranked = sorted(range(len(names)), key=lambda index: -trained[index])
        shown = [*ranked[: _CLASSES_SHOWN // 2], None, *ranked[-_CLASSES_SHOWN // 2 :]]
    table = [("class", list(rows), "")]
    for i in shown:
        if i is None:
            table.append((f"({len(names) - _CLASSES_SHOWN:,} more)", [], ""))
        else:
            table.append(
                (names[i], [f"{rows[s][i]:,}" for s in rows], "#" * -(-_BAR_WIDTH * trained[i] // max(trained)))
            )
    table.append(("all", [f"{sum(counts):,}" for counts in rows.values()], ""))
    width = max(len(name) for name, _, _ in table)
    return [
        f"{name.ljust(width)}{''.join(cell.rjust(11) for cell in cells)}  {bar}".rstrip() for name, cells, bar in table
    ]


def _notes(facts: Mapping[str, Any]) -> list[str]:
    trained = facts["class_rows"]["train"]
    sides = facts["shorter_side"]
    scaled = f"; the longer is at most {facts['max_side']}" if facts["max_side"] else ""
    notes = {
        "source": facts["source"],
        "balance": f"{' to '.join(f'{n:,}' for n in sorted({min(trained), max(trained)}))} training images in a class",
        "sizes": f"the shorter side is {sides['least']} to {sides['most']} pixels, median {sides['median']}{scaled}",
        "EXIF": "orientation is " + ("applied" if facts["exif_orientation"] else "ignored"),
        "twins": facts["duplicates"] and f"{facts['duplicates']:,} in both train and val; see _duplicates.jsonl",
        "verified": "verified_files" in facts and f"{count(facts['verified_files'], 'file')}, all intact",
        "skipped": facts["skipped"] and f"{count(facts['skipped'], 'unreadable image')}; see _skipped.jsonl",
    }
    lines = [f"{name:<9} {text}" for name, text in notes.items() if text]
    return lines + [f"  {image['id']}: {image['reason']}" for image in facts["first_skipped"]]
