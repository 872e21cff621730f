"""Programs keep working: nothing that a release offered goes."""

from pathlib import Path

import pytest

from tests.release import surface

RECORDS = sorted((Path(__file__).parents[1] / "fixtures").glob("surface-*.txt"))
RELEASED = {line for record in RECORDS for line in record.read_text().splitlines()}
ANSWERS = {line for line in RELEASED if line.startswith(("json ", "route "))}


def test_commands_flags_keys_and_python_names_stay():
    assert len(RELEASED - ANSWERS) > 700
    assert sorted(RELEASED - ANSWERS - set(surface.declared())) == []


@pytest.mark.slow
def test_routes_and_the_keys_of_answers_stay(redis_url):
    assert len(ANSWERS) > 700
    assert sorted(ANSWERS - surface.answered(redis_url)) == []
