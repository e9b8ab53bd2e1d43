"""The data as blocks of rows: how they are stored, read, multiplied and summed over."""
