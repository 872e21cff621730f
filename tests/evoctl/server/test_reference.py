"""The reference's examples run, and their answers have the keys that it lists."""

import fnmatch
import html
import itertools
import json
import re
import shlex

import pytest
from fastapi.testclient import TestClient

import evo
from evo.storage import curves, individuals
from evo.storage.drafts import write_files
from evoctl.server.app import create_app
from evoctl.server.run_routes import run_router
from evoctl.server.runs import Runs
from tests.evo.genealogy import made_up


@pytest.fixture
def client(tmp_path):
    run, logged = made_up.run(tmp_path / "first", [1] * 5), curves.table_of(0, [(0, {"loss": ([1], [0.5])})])
    write_files(run, {curves.block_name(0): individuals.encoded(logged)})
    runs = Runs([evo.open_genealogy(run)])
    return TestClient(create_app(ecologies={}, token=None, routers=[run_router(runs)]), "http://127.0.0.1")


def test_each_route_has_an_example_that_gives_the_keys_it_lists(client):
    sections = client.get("/docs").text.split("<section>")[1:]
    assert len(sections) == sum(map(len, client.get("/openapi.json").json()["paths"].values())) > 30
    for section in sections:
        for command in re.findall("(?s)<pre>(.*?)</pre>", section):
            words = shlex.split(html.unescape(command).replace("\\\n", ""))
            options = dict(itertools.pairwise(words))
            (url,) = (word.removeprefix("$URL") for word in words if word.startswith("$URL"))
            headers = dict([options["-H"].split(": ")]) if "-H" in options else {}
            response = client.request(
                options.get("-X", "GET"), url, content=options.get("-d"), headers=headers
            )
            assert response.is_success, (url, response.text)
        listed = dict(re.findall("<tr><td>(.*?)<td>(.*?)(?=<tr>|</table>)", section.partition("</pre>")[2]))
        answer = response.json() if response.content else {}
        assert isinstance(answer, list) == ("Each of the answer" in section), url
        keys = answer[0] if isinstance(answer, list) else answer
        assert [key for key in keys if not any(fnmatch.fnmatch(key, one) for one in listed)] == [], url
        absent = [key for key in listed if not fnmatch.filter(keys, key)]
        assert [key for key in absent if not listed[key].startswith("With ")] == [], url


def test_every_input_has_its_meaning_its_shape_and_its_allowed_values(client):
    page = html.unescape(client.get("/docs").text)
    inputs = re.findall(
        "<tr><td>([^<]*)<td>(?:body|query|path)<td>[^<]*<td>(.*?)<td>(.*?)(?=<tr>|</table>)", page
    )
    assert (
        len(inputs) > 100 and [name for name, allowed, meaning in inputs if not (allowed and meaning)] == []
    )
    found = {name: (allowed, meaning) for name, allowed, meaning in inputs}
    assert found["probs"][0] == "list of list of list of number"
    assert found["probs"][1].startswith("[world][context][token], with worlds outermost")
    assert found["measure"][0] == "<code>hellinger</code>, <code>js</code>"
    assert found["failure"][0] == "number, > 0, < 1"
    upload = client.get("/openapi.json").json()["paths"]["/ecologies/{name}"]["put"]["requestBody"]
    assert json.dumps(upload["content"]["application/json"]["example"]["counts"]).startswith("[[[50, 50]")
