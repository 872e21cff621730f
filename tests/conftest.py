import os

import pytest

from tests import support

# A test's results must not depend on the shell that runs it, and no test may reach a server that it names.
for name in ("EVO_REDIS_URL", "EVO_TOKEN", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
    os.environ.pop(name, None)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")


@pytest.fixture
def redis_server():
    server = support.RedisServer()
    yield server
    server.kill()


@pytest.fixture
def redis_url(redis_server):
    return redis_server.url


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return support.write_corpus(tmp_path_factory.mktemp("corpus") / "texts")
