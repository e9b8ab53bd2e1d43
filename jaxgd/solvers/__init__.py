"""Solvers: frozen settings with a pure `init` and `step`."""
