"""Experiments of several runs: making them, evolving them side by side, and comparing them."""
