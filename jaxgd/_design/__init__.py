"""The design matrix as blocks of rows, wherever and however they are stored."""
