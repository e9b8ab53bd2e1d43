"""Peers in another process, which times them itself, with its libraries loaded and the data in its memory.

Each line to the process names a peer and a tolerance, and its reply is the seconds that the peer took. Arrays pass
through a folder, as raw doubles in column order.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.timing import SelfTimed

HERE = Path(__file__).parent


class Session:
    """A process that holds one workload. Without its library it raises `ImportError`, as other peers do."""

    def __init__(self, library: str, X: np.ndarray, y: np.ndarray, setting: np.ndarray | float) -> None:
        if library == "adelie":  # it needs NumPy 1, and so an environment of its own
            program, probe, script = os.environ.get("ADELIE_PYTHON", ""), ["-c", "import adelie"], "adelie_peers.py"
        else:
            program, probe, script = "Rscript", ["-e", f"library({library})"], "peers.R"
        if not shutil.which(program) or subprocess.run([program, *probe], capture_output=True).returncode:
            raise ImportError(f"{library} is not installed")
        self._folder = tempfile.TemporaryDirectory()
        for name, array in {"X": X, "y": y, "setting": setting}.items():
            np.ravel(array, "F").astype(float).tofile(Path(self._folder.name, name))
        command = [program, HERE / script, self._folder.name]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def runner(self, peer: str, as_answer: Callable[[np.ndarray], object]) -> Callable[[float], SelfTimed]:
        """Return the `run` of a contender. `as_answer` takes the coefficients, in column order."""

        def run(tol: float) -> SelfTimed:
            print(peer, tol, file=self._process.stdin, flush=True)
            seconds = float(self._process.stdout.readline())
            return SelfTimed(seconds, as_answer(np.fromfile(Path(self._folder.name, "answer"))))

        return run
