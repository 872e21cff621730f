"""A Parquet file's size is known before it is unpacked, however it is packed."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ecology import InputError, load
from ecology.parquet import read_table
from evo.corpora.examples import read_examples

MIB = 2**20


def packed(table, **options):
    file = io.BytesIO()
    pq.write_table(pa.table(table), file, compression="zstd", **options)
    return file.getvalue()


def repeated(size, rows):
    return pa.DictionaryArray.from_arrays([0] * rows, ["a" * size])


def chats(contents, offsets):
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays([contents], ["content"]))


DELTA = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
# Each gives a file that unpacks to about so many MiB.
PACKINGS = {
    "one text": lambda n: packed({"a": ["a" * n * MIB]}),
    "a repeated text": lambda n: packed({"a": repeated(MIB // 8, 8 * n)}, store_schema=False),
    "a dictionary": lambda n: packed({"a": repeated(MIB // 8, 8 * n)}),
    "large texts": lambda n: packed({"a": pa.array(["a" * 1024] * 1024 * n, pa.large_string())}),
    "views": lambda n: packed({"a": pa.array(["a" * 1024] * 1024 * n, pa.string_view())}),
    "row groups": lambda n: packed({"a": ["a" * 1024] * 1024 * n}, row_group_size=1024),
    "one chat": lambda n: packed({"a": chats(repeated(MIB // 8, 8 * n), [0, 8 * n])}, store_schema=False),
    "a map": lambda n: packed(
        {"a": pa.array([[("k", "a" * 1024)]] * 1024 * n, pa.map_(pa.string(), pa.string()))}
    ),
    "shared prefixes": lambda n: packed({"a": ["a" * (MIB // 8)] * 8 * n}, **DELTA),
    "numbers": lambda n: packed({"a": [[0] * (MIB // 8)] * n}),
    "fixed widths": lambda n: packed({"a": pa.array([b"a" * 1024] * 1024 * n, pa.binary(1024))}),
}


def peak_of_refusal(read, *arguments):
    """Return the most bytes that pyarrow held at once."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    try:
        with pytest.raises(InputError, match="unpacked, it is past the limit"):
            read(*arguments)
        return pool.max_memory()
    finally:
        pa.set_memory_pool(usual)
        POOLS.append(pool)


POOLS = []
"""A pool must outlive the buffers that it gave, and a traceback may still hold some."""


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_file_is_read_within_the_limit_and_refused_past_it(packing):
    small = PACKINGS[packing](2)
    expected = pq.ParquetFile(pa.BufferReader(small)).read()["a"].to_pylist()
    names, rows = read_table(small, 4 * MIB)
    assert (names, [value for (value,) in rows]) == (["a"], expected)
    assert peak_of_refusal(read_table, PACKINGS[packing](16), 4 * MIB) < 4 * MIB


@pytest.mark.parametrize(("column", "read"), [("world", load), ("text", lambda f: read_examples(f, None))])
def test_a_tiny_file_of_1_5_gb_is_refused_in_little_memory(tmp_path, column, read):
    (tmp_path / "a.parquet").write_bytes(packed({column: repeated(6 * MIB, 256)}, store_schema=False))
    assert (tmp_path / "a.parquet").stat().st_size < 2000
    assert 0 < peak_of_refusal(read, tmp_path / "a.parquet") < 64 * MIB


def test_empty_and_missing_values_are_measured():
    columns = {"a": pa.array([None, None], pa.string()), "b.c": [[], None], "d": [{"e": "x"}, None]}
    assert list(read_table(packed(columns), MIB)[1]) == [(None, [], {"e": "x"}), (None, None, None)]
    assert list(read_table(packed({"a": pa.array([], pa.string())}), MIB)[1]) == []


def test_a_row_that_is_repeated_a_million_times_is_refused_early(tmp_path):
    row = {"world": "w", "context": "c", "token": "t", "count": 1}
    columns = {name: pa.repeat(value, 10**6) for name, value in row.items()}
    columns["count"] = pa.concat_arrays([columns["count"][1:], pa.array([-1])])  # It is never reached.
    (tmp_path / "a.parquet").write_bytes(packed(columns))
    with pytest.raises(InputError, match="rows 1 and 2 both give"):
        load(tmp_path / "a.parquet")
