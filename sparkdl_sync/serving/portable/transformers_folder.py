"""Writes a Hugging Face model as a folder that `from_pretrained` loads, with its tokenizer."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.text import TextColumn
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import quiet_transformers, required
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.serving.export import build_model, spec_of
from sparkdl_sync.serving.portable.checking import Written, checked_difference
from sparkdl_sync.serving.predictor import Predictor
from sparkdl_sync.tasks.outputs import main_output, math_of
from sparkdl_sync.tasks.spec import TaskSpec


@torch.no_grad()
def write(exported: Exported, cells: Cells, folder: Path) -> Written:
    """Write the folder, and check what the library loads from it."""
    spec = spec_of(exported)
    model: Any = build_model(exported)
    remarks = []
    if hasattr(model, "merge_and_unload"):
        model = model.merge_and_unload()
        remarks.append("The adapters are merged into the weights.")
    if not isinstance(model, transformers.PreTrainedModel) or not hasattr(transformers, type(model).__name__):
        raise UsageError(f"{type(model).__name__} is not one of the models of transformers. Export as onnx or mlflow.")
    _describe_outputs(model, spec)
    text = next((feature for feature in exported.card.inputs.features if isinstance(feature, TextColumn)), None)
    predictor = Predictor(exported, torch.device("cpu"))
    inputs = predictor.inputs(cells)
    with quiet_transformers():
        model.save_pretrained(folder)
        loaded = getattr(transformers, type(model).__name__).from_pretrained(folder).eval()
        if text:
            _tokenizer(exported.files[str(text.file)], model.config).save_pretrained(folder)
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
            tokens = dict(tokenizer(cells[text.source].to_pylist(), padding=True, truncation=True, return_tensors="pt"))
            inputs = inputs | {text.name: tokens} if text.name in inputs else tokens
    if exported.card.preprocessing.transform:
        remarks.append("Your transform is not in it. Apply it first.")
        inputs = predictor.inputs(cells)
    # The label's scale is in the weights now.
    math = math_of(spec.outputs.changed(means=None, deviations=None))
    values = math.predict(main_output(exported.recipe.forward(spec)(loaded, inputs)))
    return Written(checked_difference(values, predictor.values(cells)), remarks)


def _describe_outputs(model: Any, spec: TaskSpec) -> None:
    """Name the classes, and make a regression give the label's own units."""
    outputs = spec.outputs
    classes = outputs.classes
    if classes and len(classes) == model.config.num_labels:
        model.config.id2label = dict(enumerate(classes))
        model.config.label2id = {name: index for index, name in enumerate(classes)}
    if spec.own:
        return
    of_classes = "multi_label_classification" if outputs.are_flags else "single_label_classification"
    model.config.problem_type = "regression" if outputs.are_numbers else of_classes
    if outputs.means and outputs.deviations:
        head = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)][-1]
        if head.bias is None:
            raise UsageError("This model's last layer has no bias to hold the label's mean. Export as onnx or mlflow.")
        deviations = torch.tensor(outputs.deviations)
        head.weight.mul_(deviations[:, None])
        head.bias.mul_(deviations).add_(torch.tensor(outputs.means))


def _tokenizer(file: bytes, config: Any) -> Any:
    stored = json.loads(file)
    backend = required("tokenizers").Tokenizer.from_str(file.decode())
    ids = {f"{name}_token": getattr(config, f"{name}_token_id", None) for name in ("bos", "eos")}
    ends = {name: backend.id_to_token(number) for name, number in ids.items() if isinstance(number, int)}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=stored["truncation"]["max_length"],
        model_input_names=["input_ids", "attention_mask"],
        pad_token=stored["padding"]["pad_token"],
        padding_side=stored["padding"]["direction"].lower(),
        **ends,
    )
