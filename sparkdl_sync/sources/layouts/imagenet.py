"""ImageNet, packed or not, as its organisers or Kaggle give it. An image's own name says what it is."""

from __future__ import annotations

import posixpath
import re

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index import archives
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import devkit, kaggle
from sparkdl_sync.sources.layouts.labels import SPLIT_NAMES, WORDNET_ID, Hints, Labelled

_VALIDATION = re.compile(r"ILSVRC2012_val_(\d{8})\.", re.IGNORECASE)
_CLASS_FOLDER = re.compile(r"(?:^|/)(n\d{8})/")
_OTHER_SPLITS = tuple(name for name, split in SPLIT_NAMES.items() if split != "train")
_FOLDERS = {"ILSVRC2012_img_train": "train", "ILSVRC2012_img_val": "val"}


def is_part(archive: File) -> bool:
    """Tell whether an archive holds ImageNet's training images, its validation images or its devkit."""
    name = posixpath.basename(archives.folder_of(archive))
    return name in _FOLDERS or name.startswith("ILSVRC2012_devkit_t12") or bool(WORDNET_ID.fullmatch(name))


def is_other_task(archive: File) -> bool:
    """Tell whether an archive is one of ImageNet's others, which have no labels, repeat images or hold boxes."""
    return archive.name.startswith("ILSVRC2012_") and not is_part(archive)


def folder_of(archive: File) -> str:
    """Give the folder that an archive stands for, with train and val in place of ImageNet's long names."""
    parent, name = posixpath.split(archives.folder_of(archive))
    return posixpath.join(parent, _FOLDERS.get(name, name))


def recognise(tree: Tree, hints: Hints) -> Labelled | None:
    """Find ImageNet's images and labels, if the source is ImageNet."""
    # By name, so that an image that is there both packed and unpacked counts once.
    train: dict[tuple[str, str], File] = {}
    val: dict[str, File] = {}
    for file in tree.images():
        folder = _CLASS_FOLDER.search(file.path)
        if _VALIDATION.match(file.name):
            val.setdefault(file.name, file._replace(label=folder and folder[1]))
        elif folder and not (above := file.path[: folder.start()].lower()).endswith(_OTHER_SPLITS):
            train.setdefault((folder[1], file.name), file._replace(label=folder[1]))
        elif folder and not above.endswith("test"):
            val.setdefault(file.path, file._replace(label=folder[1]))
    is_imagenet = any(map(_VALIDATION.match, val)) or (train and (devkit.is_there(tree) or kaggle.is_there(tree)))
    # A subset may have folders with readable names, or a list of its own.
    if not is_imagenet or (not train and (tree.named("val.txt", "val.csv") or _has_class_folders(tree))):
        return None
    if not train:
        raise UsageError(
            f"{tree.root} has ImageNet's validation images, but no training images in folders or tars named like "
            "n01440764. Give the folder that holds ILSVRC2012_img_train.tar too."
        )
    source = kaggle if kaggle.is_there(tree) else devkit
    unlabelled = [name for name, file in val.items() if file.label is None]
    if unlabelled and not source.is_there(tree):
        if tree.named("val.txt", "val.csv"):
            return None
        raise UsageError(
            f"The validation images of {tree.root} have no labels. Put ILSVRC2012_devkit_t12.tar.gz, or Kaggle's "
            "LOC_val_solution.csv, in that folder. The devkit's ground truth alone is not enough: it needs meta.mat."
        )
    labels = source.validation_labels(tree) if unlabelled else {}
    for name in unlabelled:
        number = int(name[len("ILSVRC2012_val_") :].partition(".")[0])
        if number not in labels:
            raise UsageError(f"{source.NAME} has no label for {name}. Download it again.")
        val[name] = val[name]._replace(label=labels[number])
    description = "ImageNet" + (f", with validation labels from {source.NAME}" if unlabelled else "")
    splits = {"train": list(train.values()), "val": list(val.values())}
    # Published results and pretrained models take the pixels as they are stored.
    return Labelled(description, splits, names=kaggle.names(tree) or devkit.names(tree), exif_orientation=False)


def _has_class_folders(tree: Tree) -> bool:
    return any(re.search(r"(^|/)train/[^/]+/", file.path) for file in tree.images())
