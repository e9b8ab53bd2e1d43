"""Objectives: all that a solver sees of a problem."""
