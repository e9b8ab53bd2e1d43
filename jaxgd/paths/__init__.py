"""Fits along a grid of L1 strengths, and their held-out losses."""
