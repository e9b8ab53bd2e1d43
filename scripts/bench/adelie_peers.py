"""adelie's side of sessions.py."""

import os
import sys
import time

import adelie
import numpy as np

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    y = np.fromfile("y")
    X = np.fromfile("X").reshape(len(y), -1, order="F")
    options = {"lmda_path": np.fromfile("setting"), "n_threads": os.cpu_count(), "early_exit": False}
    for peer, tol in map(str.split, sys.stdin):
        family = getattr(adelie.glm, peer.removeprefix("adelie_"))
        began = time.perf_counter()
        state = adelie.grpnet(X, family(y), tol=float(tol), irls_tol=float(tol), progress_bar=False, **options)
        seconds = time.perf_counter() - began
        np.column_stack([state.intercepts, state.betas.toarray()]).tofile("answer")
        print(seconds, flush=True)
