"""Nested arrays as bytes and back, with no pickle; and digests of whatever a sum depends on."""

import hashlib
import io
import json
import re

import jax
import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._io.types import Json

_DIGEST_BYTES = 16
_ADDRESS = re.compile("0x[0-9a-f]{6,}")  # in a function's repr, where it differs from process to process


def pack(tree: PyTree) -> bytes:
    """Return nested dicts, lists, tuples and arrays as a line of JSON, followed by each array in .npy format."""
    arrays = io.BytesIO()

    def outline(node: PyTree) -> Json:
        if isinstance(node, np.ndarray | np.generic):
            np.save(arrays, node, allow_pickle=False)
            return {"array": None}
        if isinstance(node, dict):
            return {"dict": [[key, outline(value)] for key, value in node.items()]}
        if isinstance(node, list | tuple):
            return {"list" if isinstance(node, list) else "tuple": list(map(outline, node))}
        return node

    return json.dumps(outline(tree)).encode() + b"\n" + arrays.getvalue()


def unpack(content: bytes) -> PyTree:
    """Return what `pack` was given."""
    file = io.BytesIO(content)

    def build(node: Json) -> PyTree:
        match node:
            case {"array": _}:
                return np.load(file, allow_pickle=False)[()]
            case {"dict": pairs}:
                return {key: build(value) for key, value in pairs}
            case {"list": items}:
                return list(map(build, items))
            case {"tuple": items}:
                return tuple(map(build, items))
        return node

    return build(json.loads(file.readline()))


def digest(tree: PyTree) -> str:
    """Return a hash that is the same in any process for equal arrays and equal code."""
    leaves, structure = jax.tree.flatten(tree)
    summary = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for part in [structure, *leaves]:
        if isinstance(part, np.ndarray | np.generic | jax.Array):
            summary.update(repr((part.shape, part.dtype)).encode() + np.asarray(part).tobytes())
        else:
            summary.update(_ADDRESS.sub("", repr(part)).encode())
    return summary.hexdigest()
