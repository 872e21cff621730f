import errno
import os
import resource
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from evo.errors import Fenced, RunFailed
from evo.storage import small_files
from evo.storage.stores import open_store


@pytest.fixture(autouse=True, params=["C", "Python"])
def language(request, monkeypatch):
    if request.param == "Python":
        monkeypatch.setattr(small_files, "library", lambda: None)
    elif small_files.library() is None:
        assert not shutil.which("gcc"), "there is a compiler, but the installation did not build the library"
        pytest.skip("installed without a C compiler")


@pytest.fixture(params=["run", "a:b ü", os.fsdecode(b"caf\xe9")], ids=["plain", "colon", "latin-1"])
def root(request, tmp_path):
    (tmp_path / request.param).mkdir()
    assert open_store(tmp_path / request.param).keeper().begin(1)
    return tmp_path / request.param


def files_in(root):
    paths = (path for path in root.rglob("*") if path.is_file() and path.name != "holder.json")
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}


def open_in(folder):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(link.readlink())
    return [path for path in found if path.is_relative_to(folder)]


def test_files_arrive_whole_in_old_and_new_folders_and_go_without_a_trace(root):
    files = {f"new/{number % 3}/{number}": bytes([0, number]) * number * 999 for number in range(70)}
    writer = open_store(root).writer(1)
    writer.create("new/0/0", b"it is replaced")
    writer.create_all(files)
    assert files_in(root) == files and not open_in(root)
    assert len({(root / name).stat().st_mode for name in [*files, "writers/1/holder.json"]}) == 1
    writer.delete("new")
    assert [path.name for path in root.rglob("*")] == ["writers", "1", "holder.json"]


def test_deleting_a_folder_leaves_what_its_links_lead_to(root, tmp_path):
    for folder in (root / "old", tmp_path / "other"):
        folder.mkdir()
    (tmp_path / "other" / "kept").write_bytes(b".")
    for link in ("old/link", "link"):
        (root / link).symlink_to(tmp_path / "other")
    for name in ("old", "link"):
        open_store(root).writer(1).delete(name)
    assert files_in(tmp_path / "other") == {"kept": b"."}
    assert [path.name for path in root.rglob("*")] == ["writers", "1", "holder.json"]


@pytest.mark.parametrize("place", [0, 17, 31, 32, 39])
@pytest.mark.parametrize(
    ("path", "error"),
    [("none/file", errno.ENOENT), ("/dev/full", errno.ENOSPC), ("/dev/null", errno.EINVAL)],
    ids=["opened", "written", "synced"],
)
def test_a_file_that_cannot_be_stored_is_an_error_wherever_it_stands(tmp_path, place, path, error):
    paths = [str(tmp_path / (path if number == place else str(number))) for number in range(40)]
    with pytest.raises(OSError, match=os.strerror(error)):
        small_files.write_synced(paths, [b"."] * 40)
    assert not open_in(tmp_path)


def test_a_file_that_fits_only_in_part_gets_no_name_and_leaves_nothing(root):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, limits[1]))
    try:
        with pytest.raises(RunFailed, match=r"cannot write .*File too large"):
            open_store(root).writer(1).create_all({"new/small": b".", "new/large": bytes(2**24 + 1)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not files_in(root)


def test_a_name_that_cannot_be_given_is_an_error(root):
    (root / "new" / "b" / "taken").mkdir(parents=True)
    with pytest.raises(RunFailed, match="Is a directory"):
        open_store(root).writer(1).create_all({"new/a": b"a", "new/b": b"b", "new/c": b"c"})
    assert files_in(root) == {"new/a": b"a"}


def test_renaming_stops_at_a_missing_folder_and_raises_any_other_error(tmp_path):
    sources = [str(tmp_path / name) for name in "abc"]
    small_files.write_synced(sources, [b"."] * 3)
    assert small_files.rename_all(sources, [str(tmp_path / name) for name in ("d", "none/e", "f")]) == 1
    with pytest.raises(NotADirectoryError):
        small_files.rename_all(sources[1:], [str(tmp_path / name) for name in ("e", "d/f")])
    assert files_in(tmp_path).keys() == {"c", "d", "e"}


def test_a_writer_that_is_shut_out_after_its_writes_names_none(root, monkeypatch):
    store, write = open_store(root), small_files.write_synced
    store.writer(1).create("old/a", b"a")
    monkeypatch.setattr(small_files, "write_synced", lambda *given: (write(*given), store.keeper().begin(2)))
    with pytest.raises(Fenced):
        store.writer(1).create_all({"old/b": b"b", "new/c": b"c"})
    assert files_in(root) == {"old/a": b"a"}
