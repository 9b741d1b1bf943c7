"""Writes an exported model in formats that other tools load: ONNX, transformers and MLflow."""
