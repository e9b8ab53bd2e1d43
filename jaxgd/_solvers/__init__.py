"""Optimisation methods, the loop that runs them, and the convergence test."""
