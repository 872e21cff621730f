"""Reading a user's Parquet file, whose size is measured before it is unpacked.

pyarrow is imported where it is used, so that a JSON ecology does not wait for it.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from ecology.errors import InputError

_BATCH_ROWS = 4096


def read_table(data: bytes, most: int) -> tuple[list[str], Iterator[tuple[Any, ...]]]:
    """Return the columns' names and the rows. Raises InputError if they unpack to over `most` bytes."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def rows() -> Iterator[tuple[Any, ...]]:
        try:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise _unreadable(error) from None

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        # The first measure reads only the footer, and makes the second safe to take.
        for sizes in (_stated_sizes(file.metadata), _text_sizes(data, file.metadata, most)):
            if any(total > most for total in itertools.accumulate(sizes)):
                raise InputError(f"unpacked, it is past the limit of {most // 2**20} MiB")
        return file.schema_arrow.names, rows()
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(error) from None


def _unreadable(error: Exception) -> InputError:
    return InputError(f"it is not a readable Parquet file: {error}")


def _stated_sizes(metadata: Any) -> Iterator[int]:
    """Yield each column chunk's size once it is decompressed, or that of its values if that is more."""
    for group, column in itertools.product(range(metadata.num_row_groups), range(metadata.num_columns)):
        chunk = metadata.row_group(group).column(column)
        width = 4 if chunk.physical_type == "BYTE_ARRAY" else max(metadata.schema.column(column).length, 8)
        yield max(chunk.total_uncompressed_size, chunk.num_values * width)


def _text_sizes(data: bytes, metadata: Any, most: int) -> Iterator[int]:
    """Yield the sizes of all texts, in parts. The footer counts a text once, however many rows repeat it."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for group, column in itertools.product(range(metadata.num_row_groups), range(metadata.num_columns)):
        chunk = metadata.row_group(group).column(column)
        if chunk.physical_type != "BYTE_ARRAY":
            continue
        # Read as a dictionary, a repeated text stays one. The delta encodings cannot be read so, but no
        # text is longer than its chunk, which tells how many rows are safe to read at once.
        is_delta = any(encoding.startswith("DELTA") for encoding in chunk.encodings)
        rows = max(most // 8 // max(chunk.total_uncompressed_size, 1), 1) if is_delta else chunk.num_values
        reader = pq.ParquetFile(
            pa.BufferReader(data), metadata=metadata, read_dictionary=None if is_delta else [column]
        )
        for batch in reader.iter_batches(max(rows, 1), [group], [chunk.path_in_schema], use_threads=False):
            yield sum(map(_text_size, batch.columns))


def _text_size(array: Any) -> int:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.ExtensionArray):
        return _text_size(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_text_size, array.flatten()))
    if pa.types.is_nested(array.type):
        return _text_size(array.values)
    if isinstance(array, pa.DictionaryArray):
        lengths = pc.binary_length(array.dictionary).take(array.indices)
        return int(pc.sum(lengths, min_count=0).as_py())
    return int(array.nbytes)
