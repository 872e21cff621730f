import re

import numpy as np
import pytest

from ecology import InputError
from evo.corpora import code
from tests.evo.corpora.sources import program

SOURCE = program()


def spelt(windows):
    return ["".join(code.ALPHABET[token] for token in window) for window in windows]


def nests(text):
    brackets = re.sub("[^()]", "", text)
    while "()" in brackets:
        brackets = brackets.replace("()", "")
    return not brackets


def twins(source):
    return code.training_and_held_out(source, np.random.default_rng(0))


def test_windows_are_balanced_and_share_no_character_across_the_split():
    text = re.sub(" +", " ", re.sub("[^a-z() ]", "", SOURCE))
    windows = {text[start : start + 30]: start for start in range(0, len(text) - 29, 5)}
    usable = {window: start for window, start in windows.items() if "(" in window and nests(window)}
    training, held = ([usable[window] for window in spelt(part.balanced)] for part in twins(SOURCE))
    assert len(held) / len(usable) == pytest.approx(0.2, abs=0.03)
    assert training == [start for start in usable.values() if all(abs(start - h) >= 30 for h in held)]


def test_twins_differ_only_in_the_order_of_their_brackets():
    for part in twins(SOURCE):
        rows = zip(
            spelt(part.balanced), spelt(part.unbalanced), spelt(code.scrubbed(part.balanced)), strict=True
        )
        for balanced, unbalanced, scrubbed in rows:
            assert not nests(unbalanced)
            assert sorted(balanced) == sorted(unbalanced)
            assert re.sub("[()]", " ", balanced) == re.sub("[()]", " ", unbalanced) == scrubbed


@pytest.mark.parametrize(
    "saved",
    [
        SOURCE.upper().encode(),
        SOURCE.replace("\n", "  \r\n").encode("utf-8-sig"),
        SOURCE.replace("    ", "\t").encode("utf-16"),
        SOURCE.replace(" ", "\xa0").encode(),
    ],
    ids=["capitals", "trailing spaces", "tabs", "no-break spaces"],
)
def test_a_source_tree_as_people_keep_it(tmp_path, saved):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "main.c").write_bytes(saved)
    (tmp_path / "src" / "empty.c").touch()
    (tmp_path / "a.o").write_bytes(b"\x7fELF\0\0\0" + bytes(range(256)) * 8)
    (tmp_path / ".notes").write_text("left(out)" * 100)
    for found, clean in zip(twins(code.read_code([tmp_path], None)), twins(SOURCE), strict=True):
        assert np.array_equal(found.unbalanced, clean.unbalanced)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "has 0"),
        ("no brackets " * 500, "has 0"),
        (program(5), "too small"),
        ("f(x) " * 900, "repeats itself"),
    ],
    ids=["empty", "prose", "short", "repeated"],
)
def test_an_unusable_corpus_gets_one_message(source, message):
    with pytest.raises(InputError, match=message):
        twins(source)


def test_the_default_corpus_is_the_standard_library():
    assert "class ArgumentParser(" in code.read_code([], None)
