"""Copying a run's config, curves and winner to MLflow, Weights & Biases or TensorBoard."""

from typing import Literal

TrackerName = Literal["mlflow", "wandb", "tensorboard"]
