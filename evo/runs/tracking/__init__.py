"""Copying a run's config, curves and winner to MLflow, Weights & Biases or TensorBoard."""
