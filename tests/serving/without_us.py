"""Uses exports as a stranger would, in a Python that cannot import this package. It prints each one's values."""

import importlib.util
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image

assert importlib.util.find_spec("sparkdl_sync") is None


def run_onnx(path, columns):
    session = onnxruntime.InferenceSession(path)
    types = {"tensor(double)": float, "tensor(float)": np.float32, "tensor(string)": object}
    fed = {each.name: np.array(columns[each.name], types.get(each.type)) for each in session.get_inputs()}
    return [values.tolist() for values in session.run(None, fed)]


def images(path, files):
    session = onnxruntime.InferenceSession(path)
    pixels = (np.array(Image.open(file).convert("RGB"))[None] for file in files)
    return [session.run(["probability"], {"image": image})[0][0].tolist() for image in pixels]


def texts_by_onnx(path, texts):
    import tokenizers

    stored = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map["tokenizer"]
    encoded = tokenizers.Tokenizer.from_str(stored).encode_batch(texts)
    return run_onnx(
        path, {"input_ids": [x.ids for x in encoded], "attention_mask": [x.attention_mask for x in encoded]}
    )


def texts_by_transformers(path, texts):
    import transformers

    scores = transformers.pipeline("text-classification", path, top_k=None)(texts, truncation=True)
    return [{each["label"]: each["score"] for each in row} for row in scores]


print(json.dumps([globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]))
