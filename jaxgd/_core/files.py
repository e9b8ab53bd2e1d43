"""Writing a file so that it is whole or untouched."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

_RANDOM_BYTES = 8  # in a draft's name, so that writers in one folder do not collide


@contextmanager
def replacing(path: str | os.PathLike) -> Iterator[TextIO]:
    """Yield a text file that takes the place of `path` once it is complete."""
    if Path(path).exists() and not Path(path).is_file():  # a pipe or a device, which has nothing to damage
        with open(path, "w", encoding="utf-8", newline="") as file:
            yield file
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    # This file has no name, so nothing is left of it however the process ends.
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", dir=target.parent) as file:
        yield file
        file.seek(0)
        _put_in_place(file, target)


def _put_in_place(content: TextIO, target: Path) -> None:
    """Copy to a file beside the target, since only a file with a name can be renamed."""
    draft = target.with_name(f".jaxgd-{secrets.token_hex(_RANDOM_BYTES)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            shutil.copyfileobj(content.buffer, file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
