"""The public calls for linear models."""
