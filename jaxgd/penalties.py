"""Penalties of your own."""

from jaxgd._core.arrays import pytree
from jaxgd._core.nonsmooth import Term

__all__ = ["Term", "pytree"]
