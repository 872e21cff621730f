import gc
import os

import pytest

from tests import support

# A test's results must not depend on the shell that runs it, and no test may reach a server that it names.
for name in ("EVO_REDIS_URL", "EVO_TOKEN", "RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
    os.environ.pop(name, None)
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", PYTHONPATH=str(support.ROOT / "tests" / "startup"))
gc.set_threshold(20_000)  # As in evoctl.

# Files that start many processes. They go first, so that none is left running alone at the end.
LONG = ("tests/cluster/", "tests/test_docs", "tests/test_scripts", "tests/organisms/test_example")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONG))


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
