import pytest

from tests.actors.rig import Subject


@pytest.fixture
def subject(tmp_path):
    """Makes runs whose drivers do not outlive the test."""
    made = []

    def make(**overrides):
        made.append(Subject(tmp_path / str(len(made)), **overrides))
        return made[-1]

    yield make
    for run in made:
        run.close()
