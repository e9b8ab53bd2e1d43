"""Peers in R, which times them itself, with its packages loaded and the data in its memory."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.timing import SelfTimed


class Session:
    """An R process that holds one workload. Without R or the package it raises `ImportError`, as other peers do."""

    def __init__(self, package: str, X: np.ndarray, y: np.ndarray, setting: np.ndarray | float) -> None:
        probe = ["Rscript", "-e", f"library({package})"]
        if not shutil.which("Rscript") or subprocess.run(probe, capture_output=True).returncode:
            raise ImportError(f"R's {package} is not installed")
        self._folder = tempfile.TemporaryDirectory()
        for name, array in {"X": X, "y": y, "setting": setting}.items():
            np.ravel(array, "F").astype(float).tofile(Path(self._folder.name, name))
        command = ["Rscript", Path(__file__).with_name("peers.R"), self._folder.name]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def runner(self, peer: str, as_answer: Callable[[np.ndarray], object]) -> Callable[[float], SelfTimed]:
        """Return the `run` of a contender. `as_answer` takes the coefficients, in column order."""

        def run(tol: float) -> SelfTimed:
            print(peer, tol, file=self._process.stdin, flush=True)
            seconds = float(self._process.stdout.readline())
            return SelfTimed(seconds, as_answer(np.fromfile(Path(self._folder.name, "answer"))))

        return run
