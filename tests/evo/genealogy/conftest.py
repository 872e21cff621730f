import pytest

import evo
from tests.evo.genealogy import made_up


@pytest.fixture(params=["folder", "redis"])
def opened(request):
    """Opens a run from one store, and then the same test from the other."""
    if request.param == "folder":
        return evo.open_genealogy
    url = request.getfixturevalue("redis_url")
    return lambda run: evo.open_genealogy(made_up.publish(run, url).name, url)
