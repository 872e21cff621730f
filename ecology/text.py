"""Turning the bytes of a user's text file into text."""

from ecology.errors import InputError


class NotText(InputError):
    """The bytes fit no text encoding."""


def decoded(raw: bytes, name: str, encoding: str | None = None, *, default: str | None = None) -> str:
    """The text without a byte order mark. Messages say `name`.

    The encoding is detected unless given. Bytes that look like no text are in the `default`, if there is one.
    """
    import chardet  # Here, so that a JSON ecology does not wait for it.

    if raw and not encoding:
        encoding = chardet.detect(raw, max_bytes=len(raw) + 1)["encoding"] or default
        if encoding is None:
            raise NotText(f"{name} is not a text file")
    try:
        return raw.decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"there is no text encoding called {encoding!r}") from error
    except UnicodeError as error:
        raise InputError(f"{name} is not valid {encoding} ({error}); name its encoding") from error
