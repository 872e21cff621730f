"""Encodings that have to be guessed, and files past a limit."""

import itertools
import re
import time

import pytest

import ecology
import evo
from ecology.tables import read_csv
from evo.corpora import code, prose, splits
from evo.runs.definition import load_definition
from evoctl.options import parsed_overrides
from tests import support

RUSSIAN = "Прошлым летом моя сестра нашла возле старого дома коробку с письмами.\n" * 40
TOWNS = ["Malmö", "Århus", "Zürich", "São Paulo", "Besançon", "Tromsø"]


def test_a_stray_byte_in_a_corpus_is_named(tmp_path):
    (tmp_path / "ru.txt").write_bytes(RUSSIAN.encode() + b"it\x92s\n" + RUSSIAN.encode())
    (tmp_path / "clean.txt").write_text(RUSSIAN, "utf-16")
    (said,) = support.warnings_of(prose.world_texts, [tmp_path], None, None)
    assert all(part in said for part in ("ru.txt", "byte 0x92 in line 41", "was read as", "task.encoding"))


@pytest.mark.parametrize("towns", list(itertools.combinations(TOWNS, 2)))
def test_a_small_table_from_windows_is_read_rightly_and_named(tmp_path, caplog, towns):
    (file := tmp_path / "towns.csv").write_text(
        "world,context,token,count\n" + "".join(f"{town},toss,heads,5\n" for town in towns), "cp1252"
    )
    read = ecology.load(file).worlds
    assert all(part in caplog.text for part in ("towns.csv", "was read as Windows-125", "--encoding"))
    assert read == towns or "Windows-1252" not in caplog.text
    assert towns != ("Malmö", "Århus") or read == towns
    caplog.clear()
    assert ecology.load(file, "cp1252").worlds == towns and not caplog.text
    assert towns[1] in support.in_process("ecology", "summary", file, "--encoding", "cp1252")


@pytest.mark.parametrize("towns", list(itertools.combinations(TOWNS, 2)))
def test_a_config_is_read_as_its_warning_says(tmp_path, towns):
    text = f'organism = "tiny_organism:Tiny"\n[traits.town]\nkind = "choice"\nchoices = {list(towns)}\n'
    (file := tmp_path / "run.toml").write_text(text, "cp1252")
    (said,) = support.warnings_of(load_definition, file)
    guess = re.search(r"run.toml is not UTF-8 .* read as (\S+), .* save it as UTF-8", said)[1]
    read = load_definition(file).config.traits["town"].choices
    assert list(read) == [town.encode("cp1252").decode(guess) for town in towns]


@pytest.mark.parametrize(
    ("tokens", "is_slip"),
    [(["heads", "heads "], True), (["Tails", "tails"], True), (["a", "A"], False), ([" ", "."], False)],
)
def test_tokens_that_look_alike_draw_a_warning(tokens, is_slip):
    said = []
    rows = "".join(f'w,c,"{token}",1\n' for token in tokens)
    assert read_csv(f"world,context,token,count\n{rows}".encode(), warn=said.append).tokens == tuple(tokens)
    assert [repr(tokens[1]) in message for message in said] == [True] * is_slip


@pytest.mark.parametrize("name", ["run.toml", "worlds.json", "worlds.csv", "worlds.parquet"])
def test_a_file_of_5_gb_is_refused_at_once(tmp_path, name):
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(5 * 10**9)
    with pytest.raises(evo.InputError, match=rf"{name}.*limit of \d+ MiB"):
        (load_definition if name == "run.toml" else ecology.load)(tmp_path / name)


@pytest.mark.parametrize("depth", [60, 5_000, 100_000])
@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: f"x = {'[' * depth}{']' * depth}",
        lambda depth: f"x = {'{a = ' * depth}1{'}' * depth}",
        lambda depth: f"{'a.' * depth}a = 1",
        lambda depth: "[" + '"a" . ' * depth + "a]",
        lambda depth: f"x = {{{'a.' * depth}a = 1}}",
    ],
)
def test_deep_toml_is_refused_at_once(tmp_path, nested, depth):
    (tmp_path / "deep.toml").write_text(f"[task]\n{nested(depth)}\n")
    started = time.process_time()
    with pytest.raises(evo.InputError, match="nested 50 deep"):
        load_definition(tmp_path / "deep.toml")
    assert time.process_time() - started < 2


@pytest.mark.parametrize("assignment", [f"task.x={'[' * 5000}{']' * 5000}", f"task{'.a' * 5000}=1"], ids=len)
def test_so_is_a_deep_override(assignment):
    with pytest.raises(evo.InputError, match="nested 50 deep"):
        load_definition("quickstart", parsed_overrides([assignment]))


def test_a_small_table_of_a_huge_ecology_is_refused(tmp_path):
    rows = "".join(f"w{w},c{c},t{(100 * w + c) % 9000},1\n" for w in range(100) for c in range(100))
    (tmp_path / "sparse.csv").write_text(f"world,context,token,count\n{rows}")
    with pytest.raises(evo.InputError, match="past the limit of 25,000,000 entries"):
        ecology.load(tmp_path / "sparse.csv")


def test_a_corpus_is_the_same_in_pieces_of_any_size(corpus, monkeypatch):
    text = "  É  t\n\n é,  . 北京  x " * 20
    source = code.read_code([], None)[:60_000]

    def prepared():
        training, held_out = code.training_and_held_out(source, evo.randomness.stream(0, "test"))
        worlds = prose.read_worlds([corpus], 0).values()
        return [array.tolist() for part in (training, held_out, *worlds) for array in vars(part).values()]

    whole = prepared()
    for size in (1, 7):
        for module in (code, prose, splits):
            monkeypatch.setattr(module, "PIECE", size)
        assert prose.letters(text) == " ".join(["e t e beijing x"] * 20)
    assert prepared() == whole
