import io

import numpy as np
import pytest
from PIL import Image

from sparkdl_sync.errors import UsageError
from sparkdl_sync.sources.index.file import File
from sparkdl_sync.sources.index.tree import Tree
from sparkdl_sync.sources.layouts import imagenet, open_archives
from sparkdl_sync.sources.layouts.labels import Hints
from sparkdl_sync.storage import locate
from tests import layouts
from tests.layouts import CLASSES, LABELS, LAYOUTS, NAMES, found_in, saved, tar, under
from tests.support import in_this_process, manifest_of, shared_data, stored_rows, write_dataset


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_images_in_every_layout_get_the_same_labels(layout, tmp_path):
    files, source = LAYOUTS[layout]()
    dataset = write_dataset(saved(tmp_path / "source", files) / source, tmp_path / "data")
    assert (list(manifest_of(dataset)["splits"]), manifest_of(dataset)["skipped"]) == (["train", "val"], 0)
    for split, labels in LABELS.items():
        seen = [
            (np.asarray(Image.open(io.BytesIO(r["image"]))).tobytes(), r["label"]) for r in stored_rows(dataset, split)
        ]
        assert sorted(seen) == sorted((layouts.image(split, n).tobytes(), label) for n, label in enumerate(labels))


@pytest.mark.parametrize(("layout", "upright"), [("official", False), ("kaggle", False), ("tiny", True)])
def test_imagenets_classes_are_its_ids_and_keep_their_readable_names(layout, upright, tmp_path):
    manifest = manifest_of(write_dataset(saved(tmp_path / "source", LAYOUTS[layout]()[0]), tmp_path / "data"))
    (image,) = manifest["schema"]["features"]
    assert (manifest["classes"], manifest["class_names"], image["exif_orientation"]) == (CLASSES, NAMES, upright)


@pytest.mark.parametrize("form", ["devkit", "kaggle"])
def test_all_of_imagenets_validation_labels_are_right(form, tmp_path):
    meta = shared_data("imagenet-meta")
    if form == "devkit":
        pairs = map(str.split, (meta / "devkit_id_to_wnid.txt").read_text().splitlines())
        truth = (meta / "ILSVRC2012_validation_ground_truth.txt").read_text()
        kit = layouts.devkit([(int(number), wnid, "words", 0) for number, wnid in pairs], truth)
        files = {"ILSVRC2012_devkit_t12.tar.gz": tar(kit, "gz")}
    else:
        files = {name: (meta / name).read_bytes() for name in ("LOC_val_solution.csv", "LOC_synset_mapping.txt")}
    tree = Tree(locate(saved(tmp_path / "source", files)), locate(tmp_path / "work"), in_this_process)
    tree.walk()
    open_archives(tree)
    # Labels follow from the images' names alone, so the images need only be listed.
    tree.files += [File(f"val/ILSVRC2012_val_{n:08d}.JPEG", 1) for n in range(1, 50_001)]
    tree.files.append(File("train/n01440764/1.JPEG", 1))
    found = imagenet.recognise(tree, Hints())
    indices = {name: number for number, name in enumerate(sorted(found.labels()))}
    labels = [indices[file.label] for file in sorted(found.splits["val"])]
    assert labels == list(map(int, (meta / "val_class_index.txt").read_text().split()))


def without(files, part):
    return {name: content for name, content in files.items() if part not in name}


RAW = layouts.rows("val")[0][1]
CROSSED = {"a/1.png": RAW, "a/2.png": RAW, "b/3.png": RAW, "labels.csv": "a/1.png,x\na/2.png,y\nb/3.png,y\n"}


@pytest.mark.parametrize(
    ("files", "message", "hints"),
    [
        (without(layouts.official(), "devkit"), "have no labels. Put ILSVRC2012_devkit", None),
        (without(layouts.kaggle(), "LOC_"), "have no labels", None),
        (without(layouts.official(), "img_train"), "no training images", None),
        (
            without(layouts.official(), "devkit") | layouts.devkit(truth="0\n1\n2\n0\n"),
            "'0', which is not a class",
            None,
        ),
        (CROSSED, "--layout folders or --layout list", {"layout": "list"}),
        ({f"s-00{n}.tar": tar({"1.png": RAW}) for n in (0, 1)}, "--layout folders", {"layout": "folders"}),
        ({"1.png": RAW, "a.csv": "file,age,kind\n1.png,3,cat\n"}, "age, kind beside", {"label_column": "kind"}),
        ({"x/1.png": RAW, "y/1.png": RAW, "a.csv": "1.png,cat\n"}, "in x or in y. Choose with --image-root", None),
        ({"1.png": RAW, "a.csv": "1.png,cat\n1.png,dog\n"}, "as both cat and dog", None),
        (
            {"a.parquet": layouts.parquet({"a": [RAW], "b": [RAW], "label": [0]})},
            "--image-column",
            {"image_column": "b"},
        ),
        (under("small", layouts.hugging_face()) | under("large", layouts.hugging_face()), "Give one of them", None),
        ({"1.png": RAW, "a.csv": "file,label,width\n1.png,,32\n"}, "The column label of a.csv is empty", None),
        ({"a.parquet": b"PAR1 cut"}, "not readable Parquet", None),
        ({"data_batch_1": b"\x80\x02"}, "binary version", None),
    ],
    ids=range(14),
)
def test_what_is_ambiguous_or_incomplete_is_refused_with_what_settles_it(files, message, hints, tmp_path):
    with pytest.raises(UsageError, match=message):
        found_in(saved(tmp_path, files))
    if hints:
        assert found_in(tmp_path, **hints).splits["train"]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffpath,label\r\na b.png,7\r\nc.png,10\r\n",
        "sep=;\nMy pictures;;\n\n;Label;File name\n;7,0;a b.png\n;;\n;10,0;c.png\n",
        '"path"\t"label"\r"a b.png"\t 07\r".\\c.png"\t10',
        "# path label\na b.png 7\n\nc.png   10  \n",
        "path, label\na b.png, 7\npath, label\nc.png, 10\n".encode("utf-16"),
    ],
    ids=range(5),
)
def test_a_list_is_read_however_it_was_saved_and_numbers_keep_their_values(text, tmp_path):
    found = found_in(saved(tmp_path, {"a b.png": RAW, "c.png": RAW, "list.txt": text}) / "list.txt")
    labels = [(file.path, found.classes.index(file.label), file.fault) for file in found.splits["train"]]
    assert labels == [("a b.png", 7, None), ("c.png", 10, None)]


@pytest.mark.parametrize("padding", range(3))
def test_a_long_list_is_recognised_wherever_its_sample_is_cut(padding, tmp_path):
    text = " " * padding + f"1.png,{'ね' * 50}\n" * 1000
    assert found_in(saved(tmp_path, {"1.png": RAW, "list.csv": text})).classes == ["ね" * 50]


def test_a_stray_file_in_an_unknown_encoding_is_no_list(tmp_path):
    files = layouts.folders() | {"notes.txt": "犬、猫".encode("shift_jis")}
    assert found_in(saved(tmp_path, files)).description.startswith("class folders")


def test_a_lists_paths_may_be_absolute_or_start_elsewhere_and_missing_ones_are_skipped(tmp_path):
    images = saved(tmp_path / "far" / "away", {f"{n}.png": RAW for n in range(8)})
    text = "".join(f"{n}.png,{'ab'[n % 2]}\n" for n in range(7)) + f"{images}/7.png,b\ngone.png,a\n0.png,a\n"
    dataset = write_dataset(
        saved(tmp_path / "lists", {"l.csv": text}) / "l.csv", tmp_path / "data", image_root=str(images)
    )
    assert (len(stored_rows(dataset, "train") + stored_rows(dataset, "val")), manifest_of(dataset)["skipped"]) == (8, 1)
