"""Describes for a model's card how its images are prepared."""

from __future__ import annotations

from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.config.schema import Image
from sparkdl_sync.formats.model_card import Preprocessing


def preprocessing_of(schema: Schema, settings: Image, *, has_transform: bool) -> Preprocessing:
    if schema.image is None:
        return Preprocessing(transform=has_transform)
    return Preprocessing(
        transform=has_transform,
        exif_orientation=schema.image.exif_orientation,
        centre_crop_fraction=settings.centre_fraction if settings.centre_crop else None,
        size=settings.size or settings.shape[0],
        **settings.model_dump(include={"interpolation", "mean", "std"}),
    )
