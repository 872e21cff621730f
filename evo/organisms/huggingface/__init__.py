"""Causal language models from Hugging Face, as organisms."""
