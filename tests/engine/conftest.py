import pytest

import evo
from tests import support


@pytest.fixture
def evolved(tmp_path):
    """Makes a tiny run with these overrides, evolves it in this process, and returns its folder."""

    def make(name="run", redis=None, **overrides):
        run = evo.create(support.tiny(**overrides), tmp_path / name)
        assert evo.evolve(run, redis=redis) == "finished"
        return run

    return make
