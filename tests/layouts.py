"""The same labelled images, saved in each layout that people hold."""

import gzip
import io
import json
import tarfile
import tempfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.io

from sparkdl_sync.sources import layouts
from sparkdl_sync.sources.layouts import given
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.storage import locate
from tests.images import encoded, pixels
from tests.support import in_this_process

CLASSES = ["n01440764", "n02012849", "n03126707"]
NAMES = ["tench, Tinca tinca", "crane", "crane"]
# The devkit's ids are in another order than the sorted one.
DEVKIT_IDS = [3, 1, 2]
LABELS = {"train": [2, 0, 1, 1, 0, 2, 2], "val": [1, 2, 0, 2]}


def image(split, number):
    return pixels([len(split), number], 32, 32)


def rows(split):
    """Each image's number from 1, its bytes and its label."""
    return [(n + 1, encoded(image(split, n)), label) for n, label in enumerate(LABELS[split])]


def found_in(source, **hints):
    with tempfile.TemporaryDirectory() as work:
        return layouts.detect(given.list_source(locate(source), locate(work), in_this_process), Hints(**hints))


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tar(files, compression=""):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            data, member = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(columns, metadata=None, **options):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), buffer, **options)
    return buffer.getvalue()


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def in_classes(split):
    return {f"{CLASSES[label]}/{CLASSES[label]}_{n}.JPEG": raw for n, raw, label in rows(split)}


def folders():
    return under("train", in_classes("train")) | under("val", in_classes("val"))


def class_tars(split):
    files = in_classes(split)
    return {f"{c}.tar": tar({n.partition("/")[2]: raw for n, raw in files.items() if n.startswith(c)}) for c in CLASSES}


def flat_val():
    return {f"ILSVRC2012_val_{n:08d}.JPEG": raw for n, raw, _ in rows("val")}


def devkit(synsets=None, truth=None):
    synsets = synsets or [(i, wnid, words, 0) for i, wnid, words in zip(DEVKIT_IDS, CLASSES, NAMES, strict=True)]
    fields = [("ILSVRC2012_ID", "O"), ("WNID", "O"), ("words", "O"), ("num_children", "O")]
    table, buffer = np.array([*sorted(synsets), (1001, "n00001740", "entity", 2)], fields)[:, None], io.BytesIO()
    scipy.io.savemat(buffer, {"synsets": table}, do_compression=True)
    truth = truth or "".join(f"{DEVKIT_IDS[label]}\n" for label in LABELS["val"])
    files = {"meta.mat": buffer.getvalue(), "ILSVRC2012_validation_ground_truth.txt": truth}
    return under("ILSVRC2012_devkit_t12/data", files)


def official():
    return {
        "ILSVRC2012_img_train.tar": tar(class_tars("train")),
        "ILSVRC2012_img_val.tar": tar(flat_val()),
        "ILSVRC2012_devkit_t12.tar.gz": tar(devkit(), "gz"),
        "ILSVRC2012_img_test_v10102019.tar": b"never opened",
    }


def kaggle():
    boxes = "".join(f"ILSVRC2012_val_{n:08d},{f'{CLASSES[c]} 1 2 30 31 ' * n}\n" for n, _, c in reversed(rows("val")))
    counter = "".join(f"{name.removesuffix('.JPEG')} {n}\n" for n, name in enumerate(in_classes("train"), 1))
    images = under("train", in_classes("train")) | under("val", flat_val())
    return under("ILSVRC/Data/CLS-LOC", images | {"test/ILSVRC2012_test_00000001.JPEG": encoded(pixels(0))}) | {
        "ILSVRC/ImageSets/CLS-LOC/train_cls.txt": counter,
        "ILSVRC/ImageSets/CLS-LOC/val.txt": "".join(f"ILSVRC2012_val_{n:08d} {n}\n" for n, _, _ in rows("val")),
        "LOC_val_solution.csv": f"ImageId,PredictionString\n{boxes}",
        "LOC_synset_mapping.txt": "".join(f"{wnid} {words}\n" for wnid, words in zip(CLASSES, NAMES, strict=True)),
    }


def tiny():
    return {
        **{f"train/{name.replace('/', '/images/')}": raw for name, raw in in_classes("train").items()},
        **{f"val/images/val_{n}.JPEG": raw for n, raw, _ in rows("val")},
        "val/val_annotations.txt": "".join(f"val_{n}.JPEG\t{CLASSES[c]}\t0\t0\t9\t9\n" for n, _, c in rows("val")),
        "test/images/test_0.JPEG": encoded(pixels(0)),
        "words.txt": "".join(f"{wnid}\t{words}\n" for wnid, words in zip(CLASSES, NAMES, strict=True)),
    }


def hugging_face():
    features = {"huggingface": json.dumps({"info": {"features": {"label": {"names": NAMES, "_type": "ClassLabel"}}}})}

    def part(split, labels):
        return parquet(
            {"image": [{"bytes": raw, "path": None} for _, raw, _ in rows(split)], "label": labels}, features
        )

    parts = {
        "train": part("train", LABELS["train"]),
        "validation": part("val", LABELS["val"]),
        "test": part("val", [-1] * 4),
    }
    return {f"data/{name}-00000-of-00001.parquet": content for name, content in parts.items()} | {"README.md": "# Data"}


def partitioned():
    return {
        f"split={split}/label={wnid}/part-0.parquet": parquet({"content": [r for _, r, c in rows(split) if c == label]})
        for split in LABELS
        for label, wnid in enumerate(CLASSES)
    }


def shards():
    def shard(some):
        return tar({k: v for n, raw, c in some for k, v in ((f"{n:04d}.png", raw), (f"{n:04d}.cls", str(c)))})

    train = rows("train")
    return {
        "a-train-000.tar": shard(train[:4]),
        "a-train-001.tar": shard(train[4:]),
        "a-val-000.tar": shard(rows("val")),
    }


def flat():
    return {f"images/{split} {n}.png": raw for split in LABELS for n, raw, _ in rows(split)}


def one_csv():
    lines = [f"{n},{split} {n}.png,{CLASSES[c]},{split}\n" for split in LABELS for n, _, c in rows(split)]
    return flat() | {"labels.csv": "row,filename,class,split\n" + "".join(lines)}


def csv_of_ids():
    lists = {
        f"{split}.csv": "id,breed\n" + "".join(f"{n},{CLASSES[c]}\n" for n, _, c in rows(split)) for split in LABELS
    }
    return lists | {f"{split}/{n}.png": raw for split in LABELS for n, raw, _ in rows(split)}


def caffe():
    lists = {
        "train.txt": "".join(f"{name} {CLASSES.index(name[:9])}\n" for name in in_classes("train")),
        "val.txt": "".join(f"ILSVRC2012_val_{n:08d}.JPEG {label}\n" for n, _, label in rows("val")),
    }
    return lists | under("train", in_classes("train")) | under("val", flat_val())


def cifar(names, label_bytes):
    def records(split):
        planes = (image(split, n).transpose(2, 0, 1).tobytes() for n in range(len(LABELS[split])))
        return b"".join(
            bytes([9, label][-label_bytes:]) + plane for label, plane in zip(LABELS[split], planes, strict=True)
        )

    return dict(zip(names, [records("train"), records("val"), "a\nb\nc\n\n"], strict=True))


CIFAR_10 = ["data_batch_1.bin", "test_batch.bin", "batches.meta.txt"]
CLUTTER = {"photos/.DS_Store": "", "__MACOSX/photos/train/x/._1.jpg": "", "photos/train/.ipynb_checkpoints/1.png": ""}
# Each layout's files, and the source within them.
LAYOUTS = {
    "folders": lambda: (folders() | {"backup.zip": zipped(folders())}, "."),
    "folders with credits": lambda: (
        folders() | {"LICENSE.txt": "".join(f"{n} by me\n" for n in in_classes("val"))},
        ".",
    ),
    "folders with their list": lambda: (
        folders() | {"all.csv": "".join(f"{n},{n.split('/')[1]}\n" for n in folders())},
        ".",
    ),
    "official": lambda: (official(), "."),
    "official, and unpacked too": lambda: (
        official() | under("val", flat_val()) | under("all", in_classes("train")),
        ".",
    ),
    "class tars, flat val": lambda: (under("train", class_tars("train")) | under("val", flat_val()) | devkit(), "."),
    "class tars": lambda: (under("train", class_tars("train")) | under("valid", class_tars("val")), "."),
    "kaggle": lambda: (kaggle(), "."),
    "kaggle's zip": lambda: ({"imagenet.zip": zipped(kaggle())}, "imagenet.zip"),
    "tiny": lambda: (tiny(), "."),
    "tiny's zip": lambda: ({"tiny.zip": zipped(under("tiny-imagenet-200", tiny()))}, "."),
    "hugging face": lambda: (hugging_face(), "."),
    "partitioned parquet": lambda: (partitioned(), "."),
    "webdataset": lambda: (shards(), "."),
    "webdataset pattern": lambda: (shards() | {"b-train-000.tar": b"not meant"}, "a-{train-{000..001},val-000}.tar"),
    "zip": lambda: ({"a.ZIP": zipped(under("photos", folders()) | CLUTTER)}, "a.ZIP"),
    "zips of splits": lambda: ({f"{s}.zip": zipped(under(s, in_classes(s))) for s in LABELS}, "."),
    "tars in a zip": lambda: ({"a.zip": zipped({f"{s}.tar": tar(in_classes(s)) for s in LABELS})}, "a.zip"),
    "tar.gz": lambda: ({"a.tar.gz": tar(under(".", folders()), "gz")}, "a.tar.gz"),
    "tar that is gzipped unsaid": lambda: ({"a.tar": gzip.compress(tar(folders()))}, "a.tar"),
    "csv": lambda: (one_csv(), "labels.csv"),
    "csv in its folder": lambda: (one_csv(), "."),
    "csv in a zip": lambda: ({"a.zip": zipped(under("set", one_csv()))}, "a.zip"),
    "csv of ids": lambda: (csv_of_ids(), "."),
    "caffe": lambda: (caffe(), "."),
    "cifar-10": lambda: ({"c.tar.gz": tar(under("cifar-10-batches-bin", cifar(CIFAR_10, 1)), "gz")}, "c.tar.gz"),
    "cifar-100": lambda: (cifar(["train.bin", "test.bin", "fine_label_names.txt"], 2), "."),
}
