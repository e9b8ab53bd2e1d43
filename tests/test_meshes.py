"""Several devices, and several real processes on 127.0.0.1. Each runs `mesh_worker.py`."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from mesh_worker import CASES, X, Y, tall_problem
from numpy.testing import assert_allclose

import jaxgd


def launch(job, count, folder):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, Path(__file__).with_name("mesh_worker.py"), job, str(port), str(count)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": folder}
    workers = [subprocess.Popen([*command, str(index)], **streams) for index in range(count)]
    try:
        outputs = [worker.communicate(timeout=150) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    reports = [dict(json.loads(line) for line in out.splitlines() if line.startswith('["')) for out, _ in outputs]
    return reports, [worker.returncode for worker in workers], "\n".join(errors[-2000:] for _, errors in outputs)


def assert_as_in_memory(report):
    for name, options in CASES.items():
        expected = jaxgd.fit(X, Y, **options)
        room = jaxgd.fit(X[:, :0], Y, options["loss"]).value - expected.value
        assert jaxgd.fit(X, Y, init=report[name], max_steps=0, **options).value - expected.value < 1e-10 * room
    assert_allclose(report["stderr"], jaxgd.fit(X, Y, "logistic").summary().stderr, rtol=1e-5)


def test_four_devices(tmp_path):
    (report,), codes, errors = launch("fits", 1, tmp_path)
    assert codes == [0], errors
    assert_as_in_memory(report)
    assert_allclose(report["sharded array"], jaxgd.fit(X[:-1], Y[:-1], "logistic").params, atol=1e-6)


def test_two_processes_with_uneven_rows(tmp_path):
    (first, second), codes, errors = launch("fits", 2, tmp_path)
    assert codes == [0, 0], errors
    assert all(first[name] == second[name] for name in [*CASES, "stderr", "table"])
    assert_as_in_memory(first)
    table = {"x": X[:, 0], "part": ["a" if i < 3000 else "bc"[i % 2] for i in range(len(Y))]}
    assert_allclose(first["table"], jaxgd.fit(table, Y, "logistic").params, atol=1e-6)
    for report in (first, second):
        assert "NaN at row 5, column 2" in report["bad cell"] and "not doing the same fit" in report["other options"]


def test_two_processes_with_different_numbers_of_cores(tmp_path):
    (first, second), codes, errors = launch("cores", 2, tmp_path)
    assert codes == [0, 0], errors
    assert first == second
    assert_allclose(first["params"], jaxgd.fit(*tall_problem(), "logistic").params, atol=1e-6)


def test_when_one_process_dies_the_other_ends_and_the_checkpoint_resumes(tmp_path):
    _, codes, errors = launch("dies", 2, tmp_path)
    assert codes[1] == -9 and codes[0] != 0, errors
    (first, second), codes, errors = launch("resumes", 2, tmp_path)
    assert codes == [0, 0], errors
    assert first["params"] == second["params"] and max(first["passes"], second["passes"]) <= 3
    assert first["params"] == pytest.approx(jaxgd.fit(X, Y, "logistic").params, abs=1e-6)
