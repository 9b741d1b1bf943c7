"""Lets large weights reach executors through storage. Spark would hold them in the driver's small heap."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats import encoding_files
from sparkdl_sync.formats.model_card import Exported, ModelCard, read_card
from sparkdl_sync.recipes.recipe import Recipe
from sparkdl_sync.serving.export import read_weights
from sparkdl_sync.storage import Location

# Up to this size, a DataFrame of predictions does not depend on the run's folder.
LARGE_EXPORT_BYTES = 256 * 2**20


@dataclass(frozen=True)
class InStorage:
    """Stands for an exported model, whose weights an executor reads for itself."""

    folder: Location
    key: str
    recipe: Recipe
    card: ModelCard
    objects: dict[str, Any] = field(repr=False)

    def read(self) -> Exported:
        """Read the model, which must still be the one that the driver saw."""
        if read_card(self.folder).weights == self.card.weights:
            files = encoding_files.read_checked(self.folder, self.card.files)
            exported = Exported(self.recipe, self.card, read_weights(self.folder, self.card), self.objects, files)
            if exported.key == self.key:
                return exported
        raise UsageError(f"The model in {self.folder} has changed since it was loaded. Load the run again.")


def for_executors(exported: Exported, folder: Location | None) -> Exported | InStorage:
    """Give what to send in place of a model. `folder` holds the model, and is None unless executors can read it."""
    if folder is None and not isinstance(exported.weights, bytes):
        raise UsageError("A model of over 2 GB cannot travel through Spark. Keep its run where executors can read it.")
    if folder is None or len(exported.weights) + sum(map(len, exported.files.values())) <= LARGE_EXPORT_BYTES:
        return exported
    return InStorage(folder, exported.key, exported.recipe, exported.card, exported.objects)


def whole(sent: Exported | InStorage) -> Exported:
    """Give the model for what `for_executors` sent."""
    return sent.read() if isinstance(sent, InStorage) else sent
