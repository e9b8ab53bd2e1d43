"""The kinds of value that come from outside the package."""

from typing import Any

# A data frame, series, matrix or list as the user gave it. Its library need not be installed,
# so it is recognised by its attributes.
type UserData = Any

# What `json` writes and reads: nested dicts and lists of text, numbers, booleans and None.
type Json = Any

MATRIX_NDIM = 2
