"""Writes a Hugging Face model as a folder that `from_pretrained` loads, with its tokenizer."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.text import TextColumn
from sparkdl_sync.errors import UsageError
from sparkdl_sync.extras import loaded_model, quiet_transformers, required
from sparkdl_sync.formats.model_card import Exported
from sparkdl_sync.formats.outputs import Outputs
from sparkdl_sync.serving.export import build_model, spec_of
from sparkdl_sync.serving.portable.checking import Written, checked_difference, single_rows
from sparkdl_sync.serving.predictor import Predictor
from sparkdl_sync.tasks.outputs import main_output, math_of

# What `pipeline` makes of a classifier's logits, for each `problem_type`.
_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "single_label_classification": lambda logits: logits.softmax(1),
    "multi_label_classification": torch.sigmoid,
    "regression": lambda logits: logits,
}
_OTHER_FORMATS = "Export as onnx or mlflow."


@torch.no_grad()
def write(exported: Exported, cells: Cells, folder: Path) -> Written:
    """Write the folder, and check what the library loads from it, a row at a time as `pipeline` does."""
    spec = spec_of(exported)
    outputs = spec.outputs
    forward = exported.recipe.forward(spec)
    rows = list(map(Predictor(exported, torch.device("cpu")).inputs, single_rows(cells)))
    model: Any = build_model(exported)
    has_adapters = hasattr(model, "merge_and_unload")
    if has_adapters or outputs.means:
        model.float()  # Fewer digits would round away much of what is added to the weights.
    returned = [main_output(forward(model, row)) for row in rows]
    remarks = ["The adapters are merged into the weights, in float32."] if has_adapters else []
    model = merged(model) if has_adapters else model
    kind = type(model).__name__
    if not isinstance(model, transformers.PreTrainedModel) or not hasattr(transformers, kind):
        raise UsageError(f"{kind} is not one of the models of transformers. {_OTHER_FORMATS}")
    scores = _SCORES["regression"]
    if kind.endswith(("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")):
        _fit_head(model, outputs)
        if outputs.are_explained or not model.config.problem_type:
            model.config.update({"problem_type": _problem_type(outputs)})
            scores = _SCORES[_problem_type(outputs)]
        returned = list(map(math_of(outputs).predict, returned))
    elif outputs.means:
        raise UsageError(f"{kind} has no head that could hold the label's scale. {_OTHER_FORMATS}")
    if outputs.classes and len(outputs.classes) == model.config.num_labels:
        model.config.id2label = dict(enumerate(outputs.classes))
        model.config.label2id = {name: index for index, name in enumerate(outputs.classes)}
    with quiet_transformers():
        model.save_pretrained(folder)
        loaded = loaded_model(getattr(transformers, kind), str(folder)).eval()
        remarks += _write_preprocessing(exported, cells, model.config, folder)
    got = (scores(main_output(forward(loaded, row))) for row in rows)
    return Written(max(map(checked_difference, got, returned)), remarks)


def merged(model: Any) -> Any:
    """Add a PEFT model's adapters to its weights. Tied layers are parted first, because an adapter is of one alone."""
    is_tied = getattr(getattr(model, "config", None), "tie_word_embeddings", False)
    seen = set()
    for layer in model.modules():
        for name, parameter in layer.named_parameters(recurse=False):
            if id(parameter) in seen:
                setattr(layer, name, nn.Parameter(parameter.clone()))
            seen.add(id(parameter))
    with warnings.catch_warnings(action="ignore"):  # It warns of ties that are gone.
        whole = model.merge_and_unload()
    if is_tied and (last := whole.get_output_embeddings()) is not None:
        whole.config.tie_word_embeddings = torch.equal(whole.get_input_embeddings().weight, last.weight)
        whole.tie_weights()
    return whole


def _problem_type(outputs: Outputs) -> str:
    """Choose the one with which `pipeline` gives what `transform` gives."""
    if outputs.form == "probabilities" or not outputs.are_explained:
        return "regression"
    if outputs.choose_class:
        return "single_label_classification"
    return "multi_label_classification" if outputs.are_flags or outputs.form == "logits" else "regression"


def _fit_head(model: Any, outputs: Outputs) -> None:
    """Give each of two classes a logit, and a regression the label's own units."""
    if outputs.are_positions or (outputs.kind in ("binary", "labels") and outputs.form.endswith("probabilities")):
        raise UsageError(
            f"pipeline cannot score outputs of the kind {outputs.kind} and the form {outputs.form}. {_OTHER_FORMATS}"
        )
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    if outputs.kind == "binary":
        # The softmax of 0 and a logit is its sigmoid.
        for name, parameter in head.named_parameters():
            setattr(head, name, nn.Parameter(torch.cat([torch.zeros_like(parameter), parameter])))
        model.config.num_labels = 2
    if outputs.means and outputs.deviations:
        if head.bias is None:
            raise UsageError(f"This model's last layer has no bias to hold the label's mean. {_OTHER_FORMATS}")
        deviations = torch.tensor(outputs.deviations)
        head.weight.mul_(deviations[:, None])
        head.bias.mul_(deviations).add_(torch.tensor(outputs.means))


def _write_preprocessing(exported: Exported, cells: Cells, config: Any, folder: Path) -> list[str]:
    """Write any tokenizer, check it as it is loaded, and say what is left to the user."""
    remarks = ["Your transform is not in it. Apply it first."] if exported.card.preprocessing.transform else []
    text = next((feature for feature in exported.card.inputs.features if isinstance(feature, TextColumn)), None)
    if text is None:
        return [*remarks, "It has no tokenizer or processor. Prepare the inputs as they were in training."]
    file = exported.files[str(text.file)]
    _tokenizer(file, config).save_pretrained(folder)
    loaded: Any = transformers.AutoTokenizer.from_pretrained(folder)
    ours = required("tokenizers").Tokenizer.from_str(file.decode())
    limit = ours.truncation["max_length"]
    texts = text.read(cells).values.to_pylist()
    for each in [*texts, " ".join([*texts, *map(str, range(limit))])]:
        if loaded(each, truncation=True).input_ids != ours.encode(each).ids:
            raise UsageError(f"transformers loads this tokenizer otherwise than it was stored. {_OTHER_FORMATS}")
    # No file can make the library cut a text unasked.
    return [*remarks, f"Give pipeline or the tokenizer truncation=True, to cut texts at {limit} tokens as the run did."]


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
