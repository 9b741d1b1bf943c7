"""Makes a release's stored files, and records what that release gives for them.

make.py runs this as a script, in an empty folder, with the release on the path. It uses only the public interface.
"""

import contextlib
import csv
import json
import shutil
import sys
from pathlib import Path

import interface
import numpy as np
import safetensors.torch
import timm
import torch
import transformers
import users_program
import yaml
from PIL import Image
from pyspark.ml import Pipeline
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import SparkSession

import sparkdl_sync as sds

STORED = Path("stored").absolute()
SCRATCH = Path("scratch").absolute()
WEIGHTS = str(SCRATCH / "weights.safetensors")
CLASSES = ("ant", "bee", "cat")
# In the middle of an epoch, and late enough for the optimizer's state to matter.
STOPPED_STEP = 2


def write_photos():
    """Noise with one channel a little brighter, so that the loss is still falling when a run is stopped."""
    generator = np.random.default_rng(0)
    for split, count in (("train", 13), ("val", 3)):
        for channel, name in enumerate(CLASSES):
            folder = STORED / "photos" / split / name
            folder.mkdir(parents=True)
            for number in range(count):
                pixels = generator.integers(0, 200, (12, 12, 3), dtype=np.uint8)
                pixels[..., channel] += 12
                Image.fromarray(pixels).save(folder / f"{number}.png")


def write_weights():
    """Random weights with few distinct values, which compress well, and the statistics that suit them."""
    torch.manual_seed(0)
    model = timm.create_model("test_efficientnet", pretrained=False, num_classes=1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter * 8).round() / 8)
        for _ in range(50):
            model(torch.randn(16, 3, 32, 32))
    safetensors.torch.save_file(model.state_dict(), WEIGHTS)


def write_encoder():
    """A BERT of one small layer, with a tokenizer for the words of the reviews."""
    torch.manual_seed(0)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *users_program.WORDS]
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(tokens), max_position_embeddings=32, initializer_range=0.2, **shape)
    transformers.BertModel(config).save_pretrained(SCRATCH / "encoder")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(SCRATCH / "encoder")


def succeed(*words):
    code, output = interface.run_command(*words)
    if code:
        raise SystemExit(f"{words[0]} ended with the exit code {code}.")
    return output


def facts_of(folder):
    run = sds.load(folder)
    status = {key: run.status[key] for key in ("state", "step", "total_steps", "epoch", "attempts", "metrics")}
    return {"status": status, "history": json.loads(run.history.to_json(orient="records", double_precision=15))}


def predictions_of(folder):
    out = SCRATCH / f"{folder.name}.csv"
    succeed("predict", folder, STORED / "photos" / "val", out)
    with out.open() as file:
        return {row["id"]: [row["prediction"], float(row["probability"])] for row in csv.DictReader(file)}


def scored_rows(run, frame):
    """What `transform` adds to the first ten rows."""
    scored = run.transform(frame.where("number < 10")).orderBy("number")
    return [row.asDict() for row in scored.drop(*frame.columns).collect()]


def finished_run(name, first, settings):
    folder = STORED / "runs" / name
    run = sds.fit(first, run=folder, workers=2, **settings)
    data = settings["data"]
    predictions = predictions_of(folder) if isinstance(data, sds.Dataset) else scored_rows(run, data)
    return facts_of(folder) | {"classes": run.classes, "predictions": predictions}


def half_finished_run(name, first, settings):
    """Stop a run halfway, and let the release finish a copy of it."""
    folder = STORED / "runs" / name
    while not folder.exists() or sds.load(folder).status["step"] < STOPPED_STEP:
        # A budget that is spent at once allows one step.
        with contextlib.suppress(sds.RunStoppedError):
            sds.fit(first, run=folder, workers=2, budget={"time": 0.001}, **settings)
    if sds.load(folder).status["state"] != "stopped":
        raise SystemExit(f"{name} finished before it could be stopped. Give it more epochs in users_program.py.")
    copy = shutil.copytree(folder, SCRATCH / name)
    resumed = sds.fit(first, run=copy, workers=1, **settings)
    (STORED / "resumed").mkdir(exist_ok=True)
    shutil.copy(copy / "model" / "model.safetensors", STORED / "resumed" / f"{name}.safetensors")
    return facts_of(folder) | {"resumed": {"step": resumed.status["step"], "metrics": resumed.metrics}}


def saved_pipeline(frame):
    """Save a Pipeline both before and after it is fitted, and give the fitted one's predictions."""
    estimator = sds.Estimator(
        users_program.table_net,
        inputCols=["sizes", "pair"],
        labelCol="side",
        loss=torch.nn.functional.cross_entropy,
        optimizer=users_program.adam,
        epochs=3,
        batchSize=16,
        workers=1,
        settings=users_program.COMMON,
        runs=str(SCRATCH / "estimator"),
    )
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=["size"], outputCol="sizes"), estimator])
    pipeline.save(str(STORED / "pipeline"))
    fitted = pipeline.fit(frame)
    fitted.save(str(STORED / "pipeline-model"))
    rows = fitted.transform(frame.where("number < 10")).orderBy("number").collect()
    return [[row.prediction, list(row.probability)] for row in rows]


def default_settings(dataset):
    """The resolved settings of a recipe that sets nothing, without those that follow from others or the data."""
    recipe = SCRATCH / "nothing.yaml"
    recipe.write_text("max_steps: 1\n")
    sds.fit(recipe, data=dataset, run=SCRATCH / "defaults", workers=1)
    settings = flattened(yaml.safe_load((SCRATCH / "defaults" / "config.yaml").read_text()))
    return settings | {"max_steps": None, "lanes": None, "image.size": None}


def flattened(tree, prefix=""):
    flat = {}
    for key, value in tree.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def main(release):
    if release not in Path(sds.__file__).parents:
        raise SystemExit(f"sparkdl_sync came from {sds.__file__}, and not from the release in {release}.")
    SCRATCH.mkdir()
    write_photos()
    write_weights()
    write_encoder()
    shutil.copy(users_program.__file__, STORED)
    builder = SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false")
    spark = builder.getOrCreate()
    dataset = sds.prepare(STORED / "photos", STORED / "dataset")

    results = {"weights": WEIGHTS, "inspect": json.loads(succeed("inspect", dataset.path, "--json")), "runs": {}}
    for name, (first, settings) in users_program.calls(WEIGHTS).items():
        make_run = finished_run if name.endswith("finished") else half_finished_run
        data = users_program.frame_of(name, spark) or dataset
        results["runs"][name] = make_run(name, first, settings | {"data": data})
    words = users_program.sweep_words(WEIGHTS, dataset.path, STORED / "sweep")
    results["sweep"] = json.loads(succeed(*words, "--json"))
    results["pipeline"] = saved_pipeline(users_program.table(spark))
    (STORED / "results.json").write_text(json.dumps(results, default=list))  # Spark's vectors become lists.

    recipes = sorted((release / "conf" / "recipes").glob("*.yaml"))
    described = {
        "version": sds.__version__,
        "names": interface.public_names(),
        "stage_params": interface.stage_params(),
        "commands": interface.commands(),
        "settings": default_settings(dataset),
        "recipes": {file.stem: flattened(yaml.safe_load(file.read_text())) for file in recipes},
    }
    Path("interface.json").write_text(json.dumps(described, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
