"""MLflow models of release 0.1.0 import their class from this module."""

from sparkdl_sync.serving.portable.mlflow_scoring import Scoring

__all__ = ["Scoring"]
