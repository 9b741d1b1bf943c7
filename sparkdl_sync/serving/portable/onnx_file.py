"""Writes a model as one ONNX file, which takes the raw columns and gives predictions."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pyarrow as pa
import torch
from onnx import helper

from sparkdl_sync import __version__
from sparkdl_sync.columns import arrays
from sparkdl_sync.columns.column import Cells
from sparkdl_sync.columns.encoder import Port
from sparkdl_sync.columns.schema import Schema
from sparkdl_sync.columns.text import TextColumn
from sparkdl_sync.errors import UsageError
from sparkdl_sync.formats.model_card import Exported, ModelCard
from sparkdl_sync.formats.model_files import ONNX_PRODUCER
from sparkdl_sync.images.decode import decode_image
from sparkdl_sync.images.encode import png
from sparkdl_sync.serving.portable.checking import DifferenceError, Written, checked_difference, quiet, single_rows
from sparkdl_sync.serving.portable.onnx_graph import Graph
from sparkdl_sync.serving.predictor import Predictor
from sparkdl_sync.serving.results import class_values

_OPSET = 18
_ML = "ai.onnx.ml"
# Every name from torch gets this before it, so that none can be that of a user's column.
_INNER = "model/"
_VALUES = "values"
# A protobuf holds 2 GB.
_MOST_WEIGHT_BYTES = 2**31 - 2**26
# A length of 0 or 1 in an example would be taken for fixed.
_EXAMPLE_LENGTH = 3
_LONGEST_TRIED = 4096


def write(exported: Exported, cells: Cells, file: Path) -> Written:
    """Write the file, and check it with ONNX Runtime."""
    if len(exported.weights) > _MOST_WEIGHT_BYTES:
        raise UsageError("An ONNX file holds under 2 GB of weights. Export this model in another format.")
    schema = exported.card.inputs
    cells = {source: _decoded_whole(own, schema) for source, own in cells.items()}
    singles = single_rows(cells)
    graph = Graph(exported, singles[0]).eval()
    model = onnx.compose.add_prefix(_traced(graph, singles[0]), _INNER)
    _add_inputs(model, graph.ports)
    outputs = _add_outputs(model, exported.card)
    _describe(model, exported)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])

    def values(batch: Cells) -> Any:
        fed = {port.name: array for port, array in zip(graph.ports, graph.feed(batch), strict=True)}
        return session.run(outputs[:1], fed)[0]

    predictor = Predictor(exported, torch.device("cpu"))
    alone = [predictor(row)["values"].combine_chunks().flatten().to_numpy() for row in singles]
    differences = list(map(checked_difference, map(values, singles), alone))
    inputs = ", ".join(f"{port.name} ({port.dtype}, {' x '.join(map(str, port.shape))})" for port in graph.ports[:20])
    remarks = [f"It takes {inputs}{', …' if graph.ports[20:] else ''}, and gives {' and '.join(outputs)}."]
    if not schema.image:
        have_one_width = len({each.shape for each in alone}) == 1  # Otherwise there are values for each token.
        try:
            together = np.stack(alone) if have_one_width else predictor.values(cells)
            differences.append(checked_difference(values(cells), together))
        except DifferenceError:
            for each in model.graph.input:
                each.type.tensor_type.shape.dim[0].dim_value = 1
            remarks.append("It takes one row at a time, because padding or other rows would change a row's values.")
    onnx.save(model, file)
    if schema.image and exported.card.preprocessing.transform:
        remarks.append("Your transform is not in it, because that takes PIL images. Apply it first.")
    return Written(max(differences), remarks)


def _decoded_whole(cells: pa.Array, schema: Schema) -> pa.Array:
    """Decode images as the graph's user will. Scoring decodes a large JPEG at a smaller scale."""
    if not schema.image or not arrays.is_binary(cells.type):
        return cells
    upright = schema.image.exif_orientation
    return pa.array([png(decode_image(image, exif_orientation=upright)) for image in cells.to_pylist()], cells.type)


def _traced(graph: Graph, row: Cells) -> onnx.ModelProto:
    examples = _examples(graph, row)
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, length in enumerate(port.shape) if isinstance(length, str)}
        for port in graph.ports
    )
    try:
        with quiet():
            program = torch.onnx.export(
                graph,
                examples,
                dynamo=True,
                dynamic_shapes=(dynamic,),
                output_names=[_VALUES],
                opset_version=_OPSET,
                verbose=False,
            )
    except Exception as error:  # The exporter raises many types.
        reason = " ".join(str(error.__cause__ or error).split())[:300]
        raise UsageError(
            f"torch cannot turn this model into ONNX: {reason}\nUse x.shape[0] in place of len(x), and do not branch "
            "on a tensor's values. The format mlflow takes any model."
        ) from error
    assert program is not None
    _require_one_branch(graph, row, program)
    traced: onnx.ModelProto = program.model_proto
    return traced


def _examples(graph: Graph, row: Cells, steps: int | None = None) -> tuple[torch.Tensor, ...]:
    """Make the graph's inputs from a row. `steps` is the length of every sequence."""
    examples = []
    for port, fed in zip(graph.ports, graph.feed(row), strict=True):
        shape = list(fed.shape)
        for axis in (axis for axis, length in enumerate(port.shape) if isinstance(length, str)):
            shape[axis] = steps if steps and axis else max(shape[axis], _EXAMPLE_LENGTH)
        is_looked_up = port.indices is not None
        examples.append(torch.tensor(np.zeros(shape, np.int64) if is_looked_up else np.resize(fed, shape)))
    return tuple(examples)


def _require_one_branch(graph: Graph, row: Cells, program: Any) -> None:
    """A trace follows one branch of an `if` on a length, and ONNX forgets for which lengths that holds."""
    ranges = program.exported_program.range_constraints.values()
    beyond = {length for each in ranges for length in (each.lower - 1, each.upper + 1) if 1 < length <= _LONGEST_TRIED}
    for steps in beyond:
        examples = _examples(graph, row, int(steps))
        try:
            with torch.no_grad():
                expected = graph(*examples)
        except Exception:  # The model has no such branch, as past its last position.
            continue
        checked_difference(program(*examples)[0], expected)


def _add_inputs(model: onnx.ModelProto, ports: Sequence[Port]) -> None:
    """Give the graph's inputs their columns' names, and look up the categories."""
    inner = [each.name for each in model.graph.input]
    del model.graph.input[:]
    for port, name in zip(ports, inner, strict=True):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(object if port.dtype == "string" else port.dtype))
        model.graph.input.append(helper.make_tensor_value_info(port.name, kind, port.shape))
        node = helper.make_node("Identity", [port.name], [name])
        if port.indices is not None:
            # An empty list of keys is not allowed.
            indices = port.indices or {"" if port.dtype == "string" else 0: 0}
            table: dict[str, Any] = {f"keys_{port.dtype}s": list(indices), "values_int64s": list(indices.values())}
            node = helper.make_node("LabelEncoder", [port.name], [name], domain=_ML, default_int64=0, **table)
        model.graph.node.insert(0, node)
    if any(port.indices is not None for port in ports):
        model.opset_import.append(helper.make_opsetid(_ML, 2))


def _add_outputs(model: onnx.ModelProto, card: ModelCard) -> list[str]:
    """Name the values, and add the predicted class where rows have one. The values' name comes first."""
    graph = model.graph
    name = "probability" if card.has_probabilities else "prediction"
    graph.node.append(helper.make_node("Identity", [graph.output[0].name], [name]))
    graph.output[0].name = name
    graph.output[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    if not card.outputs.choose_class:
        return [name]
    classes = class_values(card).to_numpy(zero_copy_only=False)
    graph.initializer.append(onnx.numpy_helper.from_array(classes, f"{_INNER}/classes"))
    scores = name
    if card.outputs.thresholds:
        scores = f"{_INNER}/scores"
        thresholds = np.array(card.outputs.thresholds, np.float32)
        graph.initializer.insert(0, onnx.numpy_helper.from_array(thresholds, f"{_INNER}/thresholds"))
        graph.node.append(helper.make_node("Div", [name, f"{_INNER}/thresholds"], [scores]))
    graph.node.append(helper.make_node("ArgMax", [scores], [f"{_INNER}/best"], axis=1, keepdims=0))
    graph.node.append(helper.make_node("Gather", [f"{_INNER}/classes", f"{_INNER}/best"], ["prediction"]))
    graph.output.append(helper.make_tensor_value_info("prediction", graph.initializer[-1].data_type, ["rows"]))
    return [name, "prediction"]


def _describe(model: onnx.ModelProto, exported: Exported) -> None:
    """Store the classes, the columns and the tokenizers, and drop the traces of the user's source files."""
    model.producer_name = ONNX_PRODUCER
    model.producer_version = __version__
    schema = exported.card.inputs
    texts = [feature for feature in schema.features if isinstance(feature, TextColumn)]
    described = {"classes": json.dumps(exported.card.outputs.classes)}
    described["columns"] = json.dumps(schema.sources)
    described["vocabularies"] = json.dumps(exported.card.carried_columns(schema))
    for text in texts:
        key = "tokenizer" if len(texts) == 1 else f"{text.source}_tokenizer"
        described[key] = exported.files[str(text.file)].decode()
    helper.set_model_props(model, described)
    for node in model.graph.node:
        del node.metadata_props[:]
