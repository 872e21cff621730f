"""Texts as people save them, and folders as they keep them."""

import unicodedata

import pytest

from ecology import InputError
from evo.corpora import files
from evo.corpora.prose import letters, read_worlds, world_texts

FRENCH = """\
L'été dernier, ma sœur a trouvé près du château une boîte où dormaient des lettres très âgées.
« Voilà qui est étrange », dit-elle à notre père. Ça ne l'a guère étonné : il connaît la forêt.
Après le dîner, nous les avons lues à côté de la fenêtre, jusqu'à ce que la lumière s'éteigne.
"""
RUSSIAN = """\
Прошлым летом моя сестра нашла возле старого дома коробку с письмами.
Вечером мы читали их у окна, пока совсем не стемнело, а утром отнесли отцу.
"""
JAPANESE = (
    "去年の夏、姉は古い家のそばで手紙の入った箱を見つけました。\n夕方、私たちは窓のそばでそれを読みました。\n"
)


def texts(folder, only=None, encoding=None):
    return world_texts([folder], only, encoding)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        (FRENCH.replace("œ", "oe"), "latin-1"),
        (RUSSIAN, "utf-16"),
        (JAPANESE, "iso2022_jp"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_any_usual_encoding_and_line_end(tmp_path, text, encoding, line_end):
    (tmp_path / "a.txt").write_bytes(text.replace("\n", line_end).encode(encoding))
    assert texts(tmp_path) == {"a": text}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN, "cp1251"), (RUSSIAN, "koi8-r"), (JAPANESE, "shift_jis"), (FRENCH, "mac_roman")],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_another_code_page_is_read_once_it_is_named(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt .* line 1: .* task\.encoding"):
        texts(tmp_path)
    assert texts(tmp_path, encoding=encoding) == {"a": text}


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        ("a.rtf", "{\\rtf1\\ansi ", "line 1 begins with {"),
        ("a.txt", "\n\n<!DOCTYPE html>", "line 3 begins with <!DOCTYPE"),
        ("a", '<div class="page">', "line 1 begins with <div"),
        ("a.HTML", "", "its name ends in .HTML"),
    ],
)
def test_markup_is_not_read_as_prose(tmp_path, name, start, cause):
    (tmp_path / name).write_text(start + FRENCH)
    with pytest.raises(InputError, match=f"{name} is not plain text, as {cause}"):
        texts(tmp_path)


def test_accents_composed_or_not_in_text_and_name(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "français.txt")).write_text(unicodedata.normalize("NFD", FRENCH))
    assert texts(tmp_path, only=["français"]) == {"français": FRENCH}


def test_a_named_encoding_is_obeyed(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"caf\xe9")
    assert texts(tmp_path, encoding="cp1251") == {"a": "cafй"}
    with pytest.raises(InputError, match=r"a\.txt is not valid utf-8"):
        texts(tmp_path, encoding="utf-8")
    with pytest.raises(InputError, match="no text encoding called 'klingon'"):
        texts(tmp_path, encoding="klingon")


def test_a_world_is_a_file_or_a_folder_and_litter_is_neither(tmp_path):
    litter = [
        ".DS_Store",
        "._a.txt",
        "Thumbs.db",
        "a.txt~",
        "~$a.txt",
        ".git/HEAD",
        "__MACOSX/a",
        "b/.hidden",
    ]
    for name in ["a.txt", "b/2.txt", "b/1/deep.md", *litter]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "b" / "loop").symlink_to(tmp_path / "b")
    assert texts(tmp_path) == {"a": "a.txt", "b": "b/1/deep.md\nb/2.txt"}
    assert texts(tmp_path / "a.txt") == {"a": "a.txt"}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "does not exist"),
        ({}, "is empty"),
        ({".DS_Store": b"x"}, "is empty"),
        ({"a.txt": b""}, "'a' is too small: it has 0 letters"),
        ({"a.txt": b"a few words"}, "'a' is too small: it has 11 letters"),
        ({"a.txt": b"12345, 67890. " * 500}, "'a' is too small: it has 0 letters"),
        ({"a.txt": b"word " * 2000}, "only repeats itself"),
        ({"a.png": b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 8}, r"a\.png is not a text file"),
        ({"a.txt": b"x", "a.md": b"y"}, "would both be the world 'a'"),
    ],
)
def test_an_unusable_corpus_gets_one_message(tmp_path, contents, message):
    folder = tmp_path / "texts"
    if contents is not None:
        folder.mkdir()
        for name, raw in contents.items():
            (folder / name).write_bytes(raw)
    with pytest.raises(InputError, match=message):
        read_worlds([folder], seed=0)


def test_an_unknown_world_a_broken_link_and_too_much_text(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    (tmp_path / "link.txt").symlink_to(tmp_path / "gone")
    for only, message in [
        ("b", "no world 'b'; it has huge, link"),
        ("link", "broken link"),
        ("huge", "limit"),
    ]:
        with pytest.raises(InputError, match=message):
            texts(tmp_path, only=[only])


@pytest.mark.parametrize(
    ("header", "footer"),
    [
        ("*** START OF THE PROJECT GUTENBERG EBOOK A ***", "*** END OF THE PROJECT GUTENBERG EBOOK A ***"),
        ("***START OF THIS PROJECT GUTENBERG EBOOK A\nTITLE***", "End of Project Gutenberg's A, by B"),
        ("*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*END*", "End of the Project Gutenberg Etext of A"),
    ],
)
def test_gutenbergs_header_and_footer_go(tmp_path, header, footer):
    book = f"The Project Gutenberg eBook of A\n\n{header}\n\n{FRENCH}\n{footer}\n\nThe licence.\n"
    (tmp_path / "a.txt").write_text(book, encoding="utf-8-sig", newline="\r\n")
    assert texts(tmp_path)["a"].strip() == FRENCH.strip()


def test_two_volumes_in_one_file(tmp_path):
    volume = "Header\n*** START OF THE PROJECT GUTENBERG EBOOK ***\n{}\nEnd of Project Gutenberg's A\n"
    (tmp_path / "a.txt").write_text(volume.format("one") + volume.format("two"))
    assert texts(tmp_path)["a"].split() == ["one", "two"]


def test_ivtff_markup_goes(tmp_path):
    lines = [
        "#=IVTFF Eva- 2.0",
        "# a comment",
        "<f1r> <! $I=T>",
        "<f1r.1,@P0> <%>okal.d[a:o]r,ol<->chey@130;<$>",
    ]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert letters(texts(tmp_path)["a"]) == "okal dar ol chey"
