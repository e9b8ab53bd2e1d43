"""A progress bar that appears only once a run has proved long."""

import sys
import time
from typing import TYPE_CHECKING, SupportsFloat

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE = 1.0  # seconds before a bar that was not asked for appears


class ProgressBar:
    """A bar on stderr. `wanted` is True to show it at once, False never, and None on a terminal after a while."""

    def __init__(self, wanted: bool | None, total: int | None, label: str = "") -> None:
        self._wanted = wanted
        self._total = total
        self._label = label
        self._began = time.monotonic()
        self._bar: Progress | None = None

    def update(self, steps: int, value: SupportsFloat | None = None) -> None:
        """Show the number of steps done, and the objective's value in place of the label if it is given."""
        if self._bar is None and self._due():
            self._start()
        if self._bar is not None:
            label = self._label if value is None else f"objective {float(value):.10g}"
            self._bar.update(self._task, completed=steps, description=label)

    def _start(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

        columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
        self._bar = Progress(*columns, console=Console(stderr=True), transient=not self._wanted)
        self._task = self._bar.add_task("", total=self._total)
        self._bar.start()

    def _due(self) -> bool:
        if self._wanted is not None:
            return self._wanted
        return time.monotonic() - self._began > PATIENCE and sys.stderr is not None and sys.stderr.isatty()

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()


QUIET = ProgressBar(False, None)
