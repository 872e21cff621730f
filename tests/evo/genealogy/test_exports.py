import csv
import io
import json
import shutil
import subprocess
from xml.etree import ElementTree

import dendropy
import duckdb
import numpy as np
import pandas as pd
import pytest
from phylotrackpy import systematics

import evo
from evo.genealogy.exports import FORMATS
from tests import support
from tests.evo.genealogy import made_up, naive

AWKWARD = ["=1+1", '"><b>&amp;', "back\\slash\\N", "@x,\ny", "+é", "\r=2"]


def exported(run, format, **which):
    return "".join(FORMATS[format](evo.open_genealogy(run).tree(**which)))


@pytest.fixture(params=[[1], [5], [6] * 4, [6] * 40], ids=["one", "founders", "several roots", "one root"])
def run(request, tmp_path):
    return made_up.run(tmp_path / "run", request.param, broken=0.1)


@pytest.fixture
def awkward(tmp_path):
    traits = {'="<a>\\': {"kind": "choice", "choices": AWKWARD}}
    return made_up.run(tmp_path / "awkward", [60], {"traits": traits})


@pytest.mark.parametrize("which", [{}, {"everyone": True}, {"fold": True}], ids=str)
def test_dendropy_finds_the_same_common_ancestors(run, which):
    rows = support.genealogy(run)
    tree = dendropy.Tree.get(data=exported(run, "newick", **which), schema="newick")
    tips = [tip.taxon.label for tip in tree.leaf_node_iter()]
    assert tree.is_rooted

    def named(node):
        label = node.taxon.label if node.taxon else node.label
        return label and int(label)

    if which.get("everyone"):
        assert sorted(named(node) for node in tree if named(node) is not None) == list(range(len(rows)))
    else:
        assert sorted(map(int, tips)) == naive.living(rows)
    for tip in tree.leaf_node_iter():
        assert (tip.distance_from_root() if tip.parent_node else 0) == rows[named(tip)]["generation"]
    rng = np.random.default_rng(0)
    for _ in range(20 * (len(tips) > 1)):
        pair = rng.choice(tips, 2, replace=False).tolist()
        assert named(tree.mrca(taxon_labels=pair)) == naive.mrca(rows, list(map(int, pair)))


def test_phylotrackpy_reads_the_alife_file(tmp_path):
    run, file = made_up.run(tmp_path / "run", [6] * 40), tmp_path / "alife.csv"
    rows = support.genealogy(run)
    file.write_text(exported(run, "alife"))
    tracker = systematics.Systematics(lambda organism: organism)
    tracker.load_from_file(str(file), "id", True, False)
    taxa = tracker.get_active_taxa() | tracker.get_ancestor_taxa()
    assert {
        t.get_id(): (t.get_parent() and t.get_parent().get_id(), t.get_origination_time()) for t in taxa
    } == {i: (rows[i]["parent_id"], rows[i]["generation"]) for i in naive.survivors(rows)}
    assert tracker.get_mrca().get_id() == naive.mrca(rows, naive.living(rows))


def test_duckdb_and_pandas_read_the_table_as_the_csv_and_json_have_it(run):
    stored = pd.read_parquet(run / "individuals")
    queried = duckdb.execute(
        "select * from read_parquet(?) order by id", [f"{run}/individuals/*.parquet"]
    ).df()
    written = pd.read_csv(io.StringIO(exported(run, "csv", everyone=True)))
    for other in (queried, written):
        pd.testing.assert_frame_equal(
            other.astype({"parent_id": float}), stored, check_dtype=False, rtol=1e-12
        )
    listed = json.loads(exported(run, "json", everyone=True), parse_constant=pytest.fail)
    assert [row["risk"] for row in listed] == [risk if np.isfinite(risk) else None for risk in stored["risk"]]


@pytest.mark.parametrize("format", ["csv", "alife"])
def test_no_cell_is_a_formula(awkward, format):
    rows = list(csv.DictReader(io.StringIO(exported(awkward, format), newline="")))
    assert {row['trait_="<a>\\'] for row in rows} == {"'=1+1", *AWKWARD[1:3], "'@x,\ny", "'+é", "'\r=2"}


def test_graphviz_shows_names_as_they_are(awkward, tmp_path):
    support.need(shutil.which("dot"), "Graphviz is not installed")

    def drawn(run, format):
        source = exported(run, "dot").encode()
        return subprocess.run(["dot", f"-T{format}"], input=source, capture_output=True, check=True).stdout

    texts = {text.text for text in ElementTree.fromstring(drawn(awkward, "svg")).findall(".//{*}text")}
    assert {f'="<a>\\ {value.splitlines()[0]}' for value in AWKWARD[:5]} <= texts
    run = made_up.run(tmp_path / "run", [4] * 5)
    rows = support.genealogy(run)
    edges = [
        line.split()[1:3] for line in drawn(run, "plain").decode().splitlines() if line.startswith("edge")
    ]
    assert {int(child): int(parent) for parent, child in edges} == {
        i: rows[i]["parent_id"] for i in naive.survivors(rows) if rows[i]["generation"]
    }


@pytest.mark.slow
def test_every_format_holds_a_chain_of_20000_generations(chain):
    table = evo.open_genealogy(chain).tree()
    texts = {name: "".join(write(table)) for name, write in FORMATS.items()}
    assert texts["newick"].startswith("[&R] " + "(" * 20_000 + "20000:1)19999:1)")
    assert len(json.loads(texts["json"])) == 20_001
    assert texts["csv"].count("\n") == texts["alife"].count("\n") == 20_002
    assert texts["dot"].count("->") == 20_000
    assert exported(chain, "newick", fold=True) == "[&R] (20000:20000)0;\n"
