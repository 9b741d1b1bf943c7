"""Turns a model's values for one row into its prediction, as its card says."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def takes_table(card: Mapping[str, Any]) -> bool:
    """Tell whether a model scores the columns of a table."""
    return "table" in card["preprocessing"] or "columns" in card["preprocessing"]


def is_embedding(card: Mapping[str, Any]) -> bool:
    """Tell whether a row's values are its embedding. Only a card in memory says so, and never a stored one."""
    return "embedding" in card


def has_probabilities(card: Mapping[str, Any]) -> bool:
    """Tell whether a row's values are probabilities, of classes or of labels."""
    return bool(card["classes"]) or card["outputs"] == "labels"


def prediction_type(card: Mapping[str, Any]) -> str:
    """Give Spark's name for the type of the predictions."""
    if card["outputs"] == "labels":
        return "array<string>" if card["named_labels"] else "array<double>"
    if card["classes"]:
        return "string" if card["named_labels"] else "double"
    if card["outputs"] != "regression":
        return "array<double>"
    preprocessing = card["preprocessing"]
    if "columns" in preprocessing:
        is_one = all(length == 1 for length in preprocessing["columns"]["label"]["shape"])
    else:
        is_one = preprocessing["table"]["label_width"] == 1
    return "double" if is_one else "array<double>"


def prediction(card: Mapping[str, Any], kind: str, values: list[float]) -> Any:
    """Give the likeliest class, the labels that are likelier than not, or the numbers. `kind` is their type."""
    classes = card["classes"]
    if kind == "array<string>":
        return [name for name, probability in zip(classes, values, strict=True) if probability > 0.5]
    if card["outputs"] == "labels":
        return [float(probability > 0.5) for probability in values]
    if not classes:
        return values[0] if kind == "double" else values
    best = classes[max(range(len(values)), key=values.__getitem__)]
    return best if kind == "string" else float(best)
