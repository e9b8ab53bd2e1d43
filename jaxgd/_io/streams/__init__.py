"""Rows that come in batches, or belong to several processes."""
