"""What an Arrow table, or the Parquet file that it came from, says about its columns."""

from typing import Any


def saved_index(schema: Any) -> set[str]:
    """Name the columns in which pandas has stored a data frame's index."""
    columns = (schema.pandas_metadata or {}).get("index_columns", ())
    return {name for name in columns if isinstance(name, str)}  # a plain range is described, not stored


def with_category_order(table: Any) -> Any:
    """Mark each pandas category as ordered, since its levels have an order even where pandas calls it unordered."""
    import pyarrow as pa

    for column in (table.schema.pandas_metadata or {}).get("columns", ()):
        place = table.schema.get_field_index(str(column.get("field_name")))
        if column["pandas_type"] != "categorical" or place < 0 or not pa.types.is_dictionary(table[place].type):
            continue
        kind = pa.dictionary(table[place].type.index_type, table[place].type.value_type, ordered=True)
        chunks = [
            pa.DictionaryArray.from_arrays(chunk.indices, chunk.dictionary, ordered=True)
            for chunk in table[place].chunks
        ]
        table = table.set_column(place, table.column_names[place], pa.chunked_array(chunks, kind))
    return table
