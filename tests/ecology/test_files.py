"""Ecology files, as programs and as spreadsheets write them."""

import csv
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ecology import Ecology, InputError, excess, format_partition, load, parse_partition, query, save
from tests.ecology.literal import awkward, plain

HEADER = ["world", "context", "token", "probability"]
ROWS = [
    ["NA", "1", "01", "0.25"],
    ["NA", "1", " ", "0.5"],
    ["NA", "1", "1", "0.25"],
    ["français", "1", "01", "0.125"],
    ["français", "1", "1", "0.875"],
]
CLEAN = Ecology(
    worlds=["NA", "français"],
    contexts=["1"],
    tokens=["01", " ", "1"],
    probs=[[[0.25, 0.5, 0.25]], [[0.125, 0, 0.875]]],
)
ODD_NAMES = ["NA", " ", "01", "a,b|c\\", '"', "=1+1", "'=1+1", "-", "line\nbreak", "\r", "\t", "語", " a "]


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def loaded(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(tmp_path / name)


COMMAS = [[*row[:3], row[3].replace(".", ",")] for row in ROWS]
SHEET = [["Next tokens, by world", "", "", ""], [], [" World", "CONTEXT", "Token", "Probability "], [""] * 4]
SAVED = {
    "clean": table([HEADER, *ROWS]),
    "spreadsheet": table([*SHEET, *COMMAS[:2], [""] * 4, *COMMAS[2:], []], delimiter=";").encode("utf-8-sig"),
    "quoted decimal commas": table([HEADER, *COMMAS]),
    "unicode text": table([HEADER, *ROWS], delimiter="\t").encode("utf-16"),
    "windows": table([HEADER, *ROWS]).encode("cp1252"),
    "old mac": table([HEADER, *ROWS], lineterminator="\r"),
    "separator line": "sep=;\n" + table([HEADER, *ROWS], delimiter=";"),
    "padded": table([HEADER, *ROWS], quoting=csv.QUOTE_ALL).replace(",", ", "),
    "other columns": table([[*row[::-1], "note"] for row in [HEADER, *ROWS]]),
    "percentages": table([HEADER, *([*row[:3], f"{float(row[3]):.1%}"] for row in ROWS)]),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_saved_table_is_the_clean_table(tmp_path, form, caplog):
    assert loaded(tmp_path, SAVED[form]) == CLEAN
    assert ["read as Windows-1252" in said for said in caplog.messages] == [True] * (form == "windows")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([HEADER, ["a", "c", "x", "-0.5"]], r"line 2 \(world 'a', context 'c', token 'x'\).*negative"),
        ([HEADER, ["a", "c", "x", "nan"]], "line 2 .* 'nan', not a plain finite number"),
        ([HEADER, ["a", "c", "x", "1e999"]], "line 2 .* must be finite"),
        ([HEADER, ["a", "c", "x", ""]], "line 2 .* is empty"),
        ([HEADER, ["a", "c", "x", "0.9"]], "world 'a', context 'c' is 0.9: it must be 1"),
        ([HEADER, ["a", "c", "x", "1"], ["b", "d", "x", "1"]], "world 'a', context 'd' is 0"),
        ([HEADER, ["a", "c", "x", "0.5"], ["a", "c", "x", "0.5"]], "lines 2 and 3 both give"),
        ([HEADER, ["a", "c", "x", "0", "5"]], "line 2 has 5 cells"),
        ([[*HEADER[:3], "count"], ["a", "c", "x", "1.250"]], "'1.250' is ambiguous"),
        ([[*HEADER[:3], "count"], ["a", "c", "x", "0.5"]], "whole number"),
        ([[*HEADER, "count"], ["a", "c", "x", "1", "1"]], "both a count and a probability"),
        ([HEADER[:3], ["a", "c", "x"]], "No count or probability column"),
        ([HEADER], "no rows"),
        ([], "No header"),
    ],
)
def test_a_bad_table_is_refused_by_name(tmp_path, rows, cause):
    with pytest.raises(InputError, match=f"table.csv: .*{cause}"):
        loaded(tmp_path, table(rows))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"probs": [[[1.5, -0.5]]]}, "world 'a', context 'c', token 'y' is -0.5"),
        ({"probs": [[[float("nan"), 1]]]}, "token 'x' is nan"),
        ({"probs": [[[1]]]}, "world 'a', context 'c' has 1 entries, but there are 2 tokens"),
        ({"probs": [[["0.5", 0.5]]]}, r"probs\[0\]\[0\]\[0\] is '0.5'"),
        ({"probs": None}, "needs 'probs' or 'counts'"),
        ({"counts": [[[1, 3]]]}, "probs and counts disagree"),
        ({"prior": [2]}, "the sum of prior is 2"),
        ({"priors": [1]}, "Did you mean 'prior'"),
        ({"tokens": ["x", "x"]}, "token 'x' is listed 2 times"),
    ],
)
def test_a_bad_document_is_refused_by_name(tmp_path, change, cause):
    document = {"worlds": ["a"], "contexts": ["c"], "tokens": ["x", "y"], "probs": [[[0.5, 0.5]]]}
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, json.dumps(document | change), "ecology.json")


@pytest.mark.parametrize(
    ("name", "cause"), [("a.json", "not valid JSON"), ("a.parquet", "Parquet"), ("a.xlsx", "ends in")]
)
def test_other_files_are_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        loaded(tmp_path, b"PK\x03\x04\xff", name)


def test_nothing_is_changed_or_guessed_silently(tmp_path, caplog):
    rounded = loaded(tmp_path, table([HEADER, *(["a", "c", token, "0.333"] for token in "xyz")]))
    assert rounded.probs.ravel() == pytest.approx([1 / 3] * 3)
    assert rounded.rescaled == 1
    assert "Rescaled 1 row" in caplog.text
    slips = loaded(tmp_path, table([HEADER, ["en", "c", "x", "1"], ["EN ", "c", "", "1"]]))
    assert (slips.worlds, slips.tokens) == (("en", "EN "), ("x", ""))
    assert "'en', 'EN ' look alike" in caplog.text
    assert "empty token" in caplog.text


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_saving_changes_nothing(tmp_path, suffix):
    counts = np.random.default_rng(0).integers(0, 2000, (len(ODD_NAMES),) * 3)
    odd = Ecology.from_counts(worlds=ODD_NAMES, contexts=ODD_NAMES, tokens=ODD_NAMES, counts=counts)
    for ecology in (odd, awkward(31), CLEAN):
        save(ecology, tmp_path / f"saved.{suffix}")
        assert load(tmp_path / f"saved.{suffix}") == ecology
    assert [path.name for path in tmp_path.iterdir()] == [f"saved.{suffix}"]


def test_a_saved_name_is_no_formula(tmp_path):
    save(Ecology(worlds=["=1+1"], contexts=["@c"], tokens=["+1"], probs=[[[1]]]), tmp_path / "a.csv")
    assert list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))[1][:3] == ["'=1+1", "'@c", "'+1"]


def test_parquet_from_another_program(tmp_path):
    columns = {
        "World": pa.array("aab").dictionary_encode(),
        "context": [3] * 3,
        "token": [7, 8, 7],
        "count": [1, 3, 2],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    counts = [[[1, 3]], [[2, 0]]]
    assert load(tmp_path / "a.parquet") == Ecology.from_counts(
        worlds="ab", contexts="3", tokens="78", counts=counts
    )


def test_an_ecology_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        pickle.loads(pickle.dumps(CLEAN)).probs[0, 0, 0] = 1
    with pytest.raises(AttributeError):
        CLEAN.prior = [1, 0]


def test_any_name_fits_in_a_partition():
    cells = [ODD_NAMES[:5], ODD_NAMES[5:]]
    assert parse_partition(format_partition(cells)) == cells
    assert parse_partition(" old english , b | c") == [["old english", "b"], ["c"]]


@pytest.mark.parametrize(
    ("partition", "cause"),
    [
        ("w0,w1", "leaves out 'w2'"),
        ("w0,w1|w1,w2", "'w1' is given twice"),
        ("w0,w1|w22", "Unknown world 'w22'. Did you mean 'w2'"),
        ("w0,w1||w2", "empty name"),
        ([["w0", "w1", "w2"], []], "empty cell"),
        (["w0", "w1", "w2"], "not in a list"),
    ],
)
def test_a_bad_partition_is_refused_by_name(partition, cause):
    with pytest.raises(InputError, match=cause):
        excess(plain(0, 3), partition)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("jsd", {}, "Unknown query 'jsd'"),
        ("excess", {}, "'partition' is missing"),
        ("optimum", {"beta": -1}, "beta is -1"),
        ("optimum", {"beta": float("nan")}, "beta is nan"),
        ("summary", {"tolerence": 1}, "Did you mean 'tolerance'"),
        ("summary", {"prior": [1, 0, 0]}, "prior for world 'w1' is 0"),
        ("summary", {"context_weights": [1]}, "1 entries, but there are 2 contexts"),
        ("js", {"between": ["w0"]}, "at least 2"),
        ("split", {"between": ["w0,w1", "w1"]}, "'w1' is given twice"),
        ("mixture", {"other": "other.json", "alpha": 0.5}, "other: Expected an object"),
        ("mixture", {"other": plain(0, 3), "alpha": float("nan")}, "alpha is nan"),
        ("decoding-gap", {"partition": "w0,w1,w2", "decoder": [[[1, 0, 0]]]}, "decoder for cell 'w0,w1,w2'"),
    ],
)
def test_bad_arguments_are_refused_by_name(name, arguments, cause):
    with pytest.raises(InputError, match=cause):
        query(plain(0, 3), name, **arguments)


def test_a_table_whose_tokens_are_control_characters_is_text(tmp_path):
    tokens = ("\x01", "\x02", "\x1b[31m")
    rows = "".join(f"{world},c,{token},1\n" for world in "ab" for token in tokens)
    (tmp_path / "bytes.csv").write_text(f"world,context,token,count\n{rows}")
    assert load(tmp_path / "bytes.csv").tokens == tokens
