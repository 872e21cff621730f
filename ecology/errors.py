"""The error that bad input raises, in every package."""


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the cause and stands alone."""
