"""A checkpoint is the result of every pass so far.

A fit is a function of those results, whatever its solver. So a new run repeats its own cheap steps,
finds each pass already answered, and reaches the rows again just where the old one stopped. Passes over
the sample are recorded too, because a sum taken on other cores differs in its last bits.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxgd._core.backend import PyTree
from jaxgd._core.errors import InputError
from jaxgd._design.blocks import Kernel, Rows, Sums
from jaxgd._design.scaling import Scaling
from jaxgd._io.streams.serial import digest, pack, unpack

_TAG_BYTES = 16  # of the hash that starts each record


def _tag(asked: str, content: bytes) -> bytes:
    """Return a hash that ties a recorded answer to its question."""
    return hashlib.blake2b(asked.encode() + content, digest_size=_TAG_BYTES).digest()


class Checkpoint:
    """A file of passes. SQLite makes each addition atomic.

    `identity` has digests of the data and the settings, by which a file from another fit is refused.
    """

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self._path = path
        self.is_recording = True
        with self._opened() as database:
            tables = {name for (name,) in database.execute("select name from sqlite_master where type = 'table'")}
            if not tables:
                database.execute("create table identity (name text, digest text)")
                database.execute("create table passes (asked text primary key, sums blob)")
                database.executemany("insert into identity values (?, ?)", identity.items())
            saved = dict(database.execute("select name, digest from identity"))
        for name, expected in identity.items():
            if saved.get(name) != expected:
                raise InputError(
                    f"the checkpoint {path} is from other {name}, or is damaged; delete it, or give another path"
                )

    @contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path.resolve())) as database, database:
                database.execute("begin")
                yield database
        except (sqlite3.Error, UnicodeDecodeError) as error:  # the message about a damaged table may quote its bytes
            raise InputError(
                f"cannot use {self._path} as a checkpoint ({error}). If it is a damaged one, delete it to start afresh"
            ) from None

    def answer(self, question: PyTree, make_pass: Callable[[], Sums]) -> Sums:
        """Return the sums that were recorded for this question; or else make the pass, and record it."""
        if not self.is_recording:
            return make_pass()
        asked = digest(question)
        sums = self._recorded(asked)
        if sums is None:
            sums = make_pass()
            self._record(asked, sums)
        return sums

    def _recorded(self, asked: str) -> Sums | None:
        """Return the result of a pass; None if it is absent or damaged, which SQLite itself does not check."""
        with self._opened() as database:
            records = database.execute("select cast(sums as blob) from passes where asked = ?", [asked]).fetchall()
        for (record,) in records:
            if record and record[:_TAG_BYTES] == _tag(asked, record[_TAG_BYTES:]):
                return Sums(*unpack(record[_TAG_BYTES:]))
        return None

    def _record(self, asked: str, sums: Sums) -> None:
        content = pack(sums)
        with self._opened() as database:
            database.execute("insert or replace into passes values (?, ?)", [asked, _tag(asked, content) + content])


@dataclass(frozen=True)
class Checkpointed:
    """`Rows` whose passes are memoised in a checkpoint."""

    rows: Rows
    checkpoint: Checkpoint
    name: str  # tells these rows from the others in the file
    small = False

    @property
    def blocks(self) -> int:
        return self.rows.blocks

    def sum_blocks(self, kernel: Kernel, scaling: Scaling, stride: int = 1) -> Sums:
        question = (self.name, kernel, scaling, stride)
        return self.checkpoint.answer(question, lambda: self.rows.sum_blocks(kernel, scaling, stride))

    def map_rows(self, kernel: Kernel, scaling: Scaling) -> np.ndarray:
        return self.rows.map_rows(kernel, scaling)
