"""Losses, data and penalties joined into what a solver evaluates."""
