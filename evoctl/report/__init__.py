"""A run in figures and words."""
