"""Births on one device: their steps, the cache of checkpoints, and what an error means."""
