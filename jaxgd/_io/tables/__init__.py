"""Named columns and formulas as a design matrix."""
