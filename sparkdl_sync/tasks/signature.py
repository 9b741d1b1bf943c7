"""Names a user's model after what it is made of."""

from __future__ import annotations

import copy
import hashlib
import re

from sparkdl_sync.tasks.custom import name_of
from sparkdl_sync.tasks.subject import Parts


def signature(parts: Parts) -> str:
    """Of what can be seen of the parts. A change within a function goes unnoticed."""
    optimizer = parts.optimizer and parts.optimizer(copy.deepcopy(parts.model).parameters())
    frozen = [name for name, parameter in parts.model.named_parameters() if not parameter.requires_grad]
    seen = [parts.model, frozen, name_of(parts.loss), optimizer, parts.transform]
    return hashlib.sha256(re.sub(r" at 0x\w+", "", repr(seen)).encode()).hexdigest()[:8]
