"""The generation loop, and the worker that does its births."""
