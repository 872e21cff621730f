import pytest

from tests import language


@pytest.fixture(scope="session")
def model(tmp_path_factory, corpus):
    return language.write_model(tmp_path_factory.mktemp("llama"), corpus)
