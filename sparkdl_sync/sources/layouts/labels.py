"""Tells which spellings of labels are one class."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from sparkdl_sync.columns.spelling import loose

# A run of letters in lower case, in capitals, or in camel case.
_WORD = re.compile(r"[A-Z]+|[a-z]*(?:[A-Z][a-z]+)?(?:[A-Z][a-z]{2,})*")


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
