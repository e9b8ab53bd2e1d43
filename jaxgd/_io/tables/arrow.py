"""What an Arrow table, or the Parquet file that it came from, says about its columns."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


def saved_index(schema: "pa.Schema") -> set[str]:
    """Name the columns in which pandas has stored a data frame's index."""
    columns = (schema.pandas_metadata or {}).get("index_columns", ())
    return {name for name in columns if isinstance(name, str)}  # a plain range is described, not stored


def with_category_order(table: "pa.Table") -> "pa.Table":
    """Mark each pandas category as ordered, since its levels have an order even where pandas calls it unordered."""
    import pyarrow as pa

    for description in (table.schema.pandas_metadata or {}).get("columns", ()):
        place = table.schema.get_field_index(str(description.get("field_name")))
        if description["pandas_type"] != "categorical" or place < 0 or not pa.types.is_dictionary(table[place].type):
            continue
        column = table[place]
        kind = pa.dictionary(column.type.index_type, column.type.value_type, ordered=True)
        chunks = [
            pa.DictionaryArray.from_arrays(chunk.indices, chunk.dictionary, ordered=True) for chunk in column.chunks
        ]
        table = table.set_column(place, table.column_names[place], pa.chunked_array(chunks, kind))
    return table
