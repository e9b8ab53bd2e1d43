"""What cannot work is refused, with the reason, and does not hang."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import InputError

RANDOM = np.random.default_rng(0)
NAMES = [f"x{index}" for index in range(600)]
TABLE = {name: RANDOM.random(700) for name in ["y", *NAMES]}


@pytest.mark.parametrize(
    ("right", "limit"),
    [
        ("(x0 + x1)**30", "500,000 multiplications"),
        ("x0^999999999999", "500,000 multiplications"),
        ("*".join(NAMES[:25]), "limit is 10,000"),
        (".**2", "multiplications|limit is 10,000"),
        (".:.", "limit is 10,000"),
        (":".join(f"C({name} > 0.5)" for name in NAMES[:25]), "limit is 10$"),
        (":".join(f"cr({name}, df=4)" for name in NAMES[:25]), "limit is 50,000"),
        (f"I({'+'.join(['x0'] * 600)})", "250 operations"),
        (f"I({'+'.join(['x0'] * 260)})", "250 operations"),
        (f"I({'-' * 1500}x0)", "250 operations"),
    ],
    ids=lambda value: value[:20],
)
def test_an_absurd_formula_is_refused_with_the_limit(right, limit):
    with pytest.raises(InputError, match=limit):
        jaxgd.fit_formula(f"y ~ {right}", TABLE)


def test_long_formulas_within_the_limits_are_fitted():
    design = np.column_stack([np.ones(700), *map(TABLE.get, NAMES)])
    assert_allclose(jaxgd.fit_formula(f"y ~ {' + '.join(NAMES)}", TABLE).params, np.linalg.lstsq(design, TABLE["y"])[0])
    total = jaxgd.fit_formula(f"y ~ I({' + '.join(NAMES[:149])})", TABLE)
    assert_allclose(total.params, np.polyfit(design[:, 1:150].sum(1), TABLE["y"], 1)[::-1])
    assert len(jaxgd.fit_formula(f"y ~ ({' + '.join(NAMES[:8])})**3", TABLE).coef) == 8 + 28 + 56


FORKING = """
import multiprocessing, numpy as np
from jaxgd import JaxgdError, fit, minimize

def work(job):
    try:
        return str(np.round(eval(job), 6))
    except JaxgdError as error:
        return "spawn" if "spawn" in str(error) else str(error)

def in_a_fork(*jobs):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(*pool.map_async(work, jobs).get(60))

line = "fit([0.0, 1, 2], [1.0, 3, 5])"
in_a_fork(line + ".intercept")
model = eval(line)
in_a_fork(line, "minimize(lambda x: x * x, 1.0)", "model.summary()", "model.predict([[3.0]])[0]")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a safe fork")
def test_a_forked_worker_works_or_says_to_use_spawn():
    run = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert run.stdout.split() == ["1.0", "spawn", "spawn", "spawn", "7.0"], run.stderr


def test_a_damaged_checkpoint_gives_the_right_fit_or_says_so(tmp_path):
    X, y = oracle.problem("logistic")
    path = tmp_path / "fit.ckpt"
    jaxgd.fit(X, y, "logistic", checkpoint=path)
    whole, expected = path.read_bytes(), oracle.newton("logistic", X, y)[0]
    for damage in ("null", "'text'", "substr(sums, 1, 60)", "substr(sums, 1, length(sums) - 8) || zeroblob(8)"):
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(f"update passes set sums = {damage}")
        assert_allclose(jaxgd.fit(X, y, "logistic", checkpoint=path).coef, expected, atol=1e-7)
    used = np.flatnonzero(np.frombuffer(whole, np.uint8))
    for place in np.random.default_rng(0).choice(used, 40):
        path.write_bytes(whole[:place] + b"\xff" * 3 + whole[place + 3 :] if place % 4 else whole[:place])
        try:
            assert_allclose(jaxgd.fit(X, y, "logistic", checkpoint=path).coef, expected, atol=1e-7)
        except InputError as error:
            assert "damaged" in str(error)
