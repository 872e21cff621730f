"""Reaching a Redis server, and naming it in a message."""

from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from ecology import InputError

_TIMEOUT_SECONDS = 5


def connect(url: str) -> redis.Redis:
    """A client that fails fast. It makes no connection until it is used."""
    try:
        client = redis.Redis.from_url(
            url,
            socket_timeout=_TIMEOUT_SECONDS,
            socket_connect_timeout=_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        # Only making a connection object, which opens no socket, checks the options after a "?".
        client.connection_pool.connection_class(**client.connection_pool.connection_kwargs)
    except (ValueError, TypeError):
        # The library's message may quote the password.
        raise InputError("the Redis URL must look like redis://HOST:PORT or unix:///PATH") from None
    return client


def without_password(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
